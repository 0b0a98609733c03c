"""Ways to name GPUs: nvidia-smi indices, ranges, MIG slices as 0:1, and UUID prefixes."""

import re
from collections.abc import Iterable, Sequence

from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._errors import UsageError
from gpuselect._units import parse_ranges

Selectors = int | str | Gpu | Iterable[int | str | Gpu]
_MOST_SELECTORS = 4096


def parse_selectors(value: Selectors) -> tuple[str, ...]:
    """One word for each GPU named, in order, with ranges spelt out."""
    words: list[str] = []
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        text = item.uuid if isinstance(item, Gpu) else str(item)
        for word in re.findall(r"[^\s,;\[\]]+", re.sub(r"\s*-\s*", "-", text)):
            words += _parse_word(word)
            if len(words) > _MOST_SELECTORS:
                raise UsageError(f"too many GPUs are named; give at most {_MOST_SELECTORS}")
    return tuple(words)


def _parse_word(word: str) -> list[str]:
    if re.fullmatch(r"\d{1,3}|\d{1,5}-\d{1,5}", word):
        return [str(index) for index in parse_ranges(word)]
    if re.fullmatch(r"\d+:\d+|(gpu|mig|ocl)-[\w/:.-]+|[0-9a-f]{4}[0-9a-f-]*", word.lower()):
        return [word.lower()]
    raise UsageError(f"{word!r} names no GPU; give nvidia-smi indices like 0,2-3, or UUID prefixes")


def selects(word: str, gpu: Gpu) -> bool:
    """Whether the word names this GPU or, for a slice, its card."""
    # Four digits or more are the start of a UUID, since no machine has a thousand GPUs.
    if ":" in word[:3] or (word.isdigit() and len(word) <= 3):
        return word in (str(gpu.index), short_name(gpu))
    uuids = (gpu.uuid.lower(), (gpu.mig_path or "").lower())
    return any(uuid.startswith(word) or uuid[4:].startswith(word) for uuid in uuids)


def selected(words: Iterable[str], gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that the words name, each once, in the order of the words."""
    return list(dict.fromkeys(gpu for word in words for gpu in gpus if selects(word, gpu)))
