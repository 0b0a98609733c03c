"""Ways to name GPUs: nvidia-smi indices, ranges, MIG slices as 0:1, and UUID prefixes."""

from collections.abc import Iterable, Sequence

from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._units import parse_gpu_names

Selectors = int | str | Gpu | Iterable[int | str | Gpu]


def parse_selectors(value: Selectors) -> tuple[str, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return parse_gpu_names(item.uuid if isinstance(item, Gpu) else str(item) for item in items)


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
