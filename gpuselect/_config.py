"""Site defaults: the environment beats the configuration file."""

import os
from typing import Any, NamedTuple

from gpuselect._errors import UsageError
from gpuselect._units import Percent, Size, parse_size

DEFAULT_FILE = "/etc/gpuselect.toml"
POLICIES = ("memory", "capability", "pack")
_LARGEST_FILE = 64 * 1024
VARIABLES = {
    "dir": "GPUSELECT_DIR",
    "policy": "GPUSELECT_POLICY",
    "threshold": "GPUSELECT_THRESHOLD",
}


class Settings(NamedTuple):
    dir: str = "/tmp/gpuselect"
    # GPUs that are never offered, in the words of --exclude.
    exclude: tuple[str, ...] = ()
    policy: str = "memory"
    # An exclusive claim passes over a GPU of which others use more than this.
    threshold: Size = Percent(50)


def config_file() -> str:
    return os.environ.get("GPUSELECT_CONFIG") or DEFAULT_FILE


def load_settings() -> Settings:
    path = config_file()
    written = _read_file(path)
    values = {key: _checked(key, value, path) for key, value in written.items()}
    if not os.path.isabs(written.get("dir", "/")):
        raise UsageError(f"{path}: dir must be the same for everyone; give an absolute path")
    for key, variable in VARIABLES.items():
        if text := os.environ.get(variable):
            values[key] = _checked(key, text, variable)
    return Settings(**values)


def parse_policy(text: object) -> str:
    name = str(text).strip().lower()
    if name not in POLICIES:
        raise UsageError(f"{text!r} is not a policy; use {', '.join(POLICIES)}")
    return name


def _read_file(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        if path == DEFAULT_FILE and isinstance(error, FileNotFoundError):
            return {}
        raise UsageError(
            f"cannot read {path}: {error.strerror}; mend it, or point GPUSELECT_CONFIG elsewhere"
        ) from None
    if len(content) > _LARGEST_FILE:
        raise UsageError(f"{path} is over 64 KiB; point GPUSELECT_CONFIG at the right file")
    import tomllib

    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{path}: {error}; write lines like policy = "pack"') from None


def _checked(key: str, value: Any, source: str) -> Any:
    try:
        match key, value:
            case _, dict():
                raise UsageError(f"there are no sections; remove the line [{key}]")
            case "dir", str() if value.isprintable():
                return os.path.expanduser(value)
            case "dir", _:
                raise UsageError('dir must be a path in quotes, like "/var/tmp/gpuselect"')
            case "exclude", _:
                return tuple(map(str, value if isinstance(value, list) else [value]))
            case "policy", _:
                return parse_policy(value)
            case "threshold", _:
                return _parse_threshold(value)
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None
    from difflib import get_close_matches

    nearest = get_close_matches(key.lower(), Settings._fields, n=1, cutoff=0)[0]
    raise UsageError(
        f"{source}: unknown key {key!r}; did you mean {nearest!r}? "
        f"The keys are {', '.join(Settings._fields)}"
    )


def _parse_threshold(value: Any) -> Size:
    try:
        return parse_size(value)
    except UsageError:
        raise UsageError(
            f'the threshold cannot be {value!r}; write it like "50%" or "10GiB"'
        ) from None
