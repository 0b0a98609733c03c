"""Reading the settings from the site file and the environment. The environment wins."""

import contextlib
import functools
import itertools
import os
import stat
from collections.abc import Mapping
from typing import Any

from gpuselect._base.errors import Problem, UsageError
from gpuselect._base.messages import nearest, say_once
from gpuselect._base.proc import names_of
from gpuselect._base.settings import DEFAULT_FILE, LIMIT_KEYS, TOP_KEYS, Limits, Rules, Settings

FILE_VARIABLE = "GPUSELECT_CONFIG"
MACHINE_VARIABLE = "GPUSELECT_MACHINE"
CLAIM_VARIABLE = "GPUSELECT_CLAIM"
VARIABLES = {
    "dir": "GPUSELECT_DIR",
    "policy": "GPUSELECT_POLICY",
    "threshold": "GPUSELECT_THRESHOLD",
}
_LARGEST_FILE = 64 * 1024
# The time that tomllib takes over a dotted key grows with the square of its number of parts.
_MOST_DOTS_IN_A_LINE = 100
_MOST_LINES_TRIED = 100
_KINDS_OF_ACCOUNT = ("groups", "users")


def config_file() -> str:
    """The site file's absolute path."""
    path = os.environ.get(FILE_VARIABLE) or DEFAULT_FILE
    if not os.path.isabs(path) and os.path.exists(path):
        # This process or one of its children may change folder, and must still find the file.
        path = os.environ[FILE_VARIABLE] = os.path.abspath(path)
    return path


# Programs such as Hydra change folder between their imports and their first claim.
config_file()


def described_machine() -> str | None:
    return os.environ.get(MACHINE_VARIABLE) or None


def load_settings(machine: str | None = None) -> Settings:
    """The settings as they are now. It is cheap to ask again: only a changed file is parsed.

    `machine` is the value of --machine, which wins over the variable.
    """
    path = config_file()
    return _with_overrides(*_parse_file(path, _read_file(path)), machine)


def load_usable_settings(machine: str | None = None) -> Settings:
    """Like `load_settings`, but a mistake in the site file costs only its own line.

    This is for looking at claims and for ending them. New claims wait until the file is mended,
    since the broken line may be the one that keeps them off a GPU.
    """
    path = config_file()
    content = _read_file(path)
    try:
        parsed = _parse_file(path, content)
    except UsageError as error:
        say_once(f"{error} (this command goes on without that line)")
        parsed = _parse_file(path, _usable_lines(path, content))
    return _with_overrides(*parsed, machine)


def _usable_lines(path: str, content: bytes) -> bytes:
    usable = b""
    lines = (line for line in content.splitlines() if line.strip()[:1] not in (b"", b"#"))
    for line in itertools.islice(lines, _MOST_LINES_TRIED):
        with contextlib.suppress(UsageError):
            _parse_file(path, usable + line)
            usable += line + b"\n"
    return usable


def _with_overrides(
    settings: Settings, warnings: tuple[Problem, ...], machine: str | None
) -> Settings:
    for warning in warnings:
        say_once(str(warning))
    overrides: dict[str, Any] = {"machine": described_machine() if machine is None else machine}
    for key, variable in VARIABLES.items():
        if text := os.environ.get(variable):
            try:
                overrides[key] = TOP_KEYS[key](text)
            except UsageError as error:
                raise UsageError(f"{variable}: {error.cause}", error.remedy) from None
    if "dir" in overrides:
        overrides["dir"] = os.path.expanduser(overrides["dir"])
    return settings._replace(limits=limits_of(os.geteuid(), settings.rules), **overrides)


def limits_of(uid: int, rules: Rules) -> Limits:
    if not (rules.groups or rules.users):
        return rules.everyone

    return rules.limits_of(*names_of(uid))


def refreshed(settings: Settings) -> Settings:
    """The same settings, with the site file's rules as they are now.

    A file that cannot be read changes nothing, since its administrator may be editing it.
    """
    try:
        latest = _parse_file(settings.file, _read_file(settings.file))[0]
    except UsageError:
        return settings
    limits = limits_of(os.geteuid(), latest.rules)
    return settings._replace(
        exclude=latest.exclude, queue=latest.queue, limits=limits, rules=latest.rules
    )


def unknown_key_warnings() -> tuple[Problem, ...]:
    path = config_file()
    return _parse_file(path, _read_file(path))[1]


def _read_file(path: str) -> bytes:
    remedy = f"mend it, or point {FILE_VARIABLE} elsewhere"
    try:
        if stat.S_ISFIFO(os.stat(path).st_mode):
            raise UsageError(f"{path} is a pipe, which can be read only once", "save it as a file")
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        if path == DEFAULT_FILE and isinstance(error, FileNotFoundError):
            return b""
        raise UsageError(f"cannot read {path}: {error.strerror}", remedy) from None
    if len(content) > _LARGEST_FILE:
        raise UsageError(f"{path} is over 64 KiB", f"point {FILE_VARIABLE} at the right file")
    return content


@functools.lru_cache(maxsize=1)
def _parse_file(path: str, content: bytes) -> tuple[Settings, tuple[Problem, ...]]:
    """The file's settings, and a warning for each key that this release does not know."""
    try:
        top = _parse_toml(content) if content else {}
        limits = _section(top.pop("limits", {}), "limits")
        warnings = [_check_unknown_top_key(key, top[key]) for key in top if key not in TOP_KEYS]
        settings = Settings(
            **{key: parse(top[key]) for key, parse in TOP_KEYS.items() if key in top},
            rules=_parse_rules(limits, warnings),
            file=path,
        )
        if not os.path.isabs(settings.dir):
            raise UsageError("dir must be the same for everyone", "give an absolute path")
    except UsageError as error:
        raise UsageError(f"{path}: {error.cause}", error.remedy) from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply", "remove the extra brackets") from None
    except ValueError:
        # Python refuses to convert a number of thousands of digits.
        raise UsageError(f"{path} has a number that is far too long", "shorten it") from None
    return settings, tuple(Problem(f"{path}: {cause}", remedy) for cause, remedy in warnings)


def _parse_rules(limits: dict[str, Any], warnings: list[Problem]) -> Rules:
    def parse(entries: object, name: str) -> dict[str, Any]:
        entries = _section(entries, name)
        warnings.extend(
            _check_unknown_limit(k, entries[k], name) for k in entries if k not in LIMIT_KEYS
        )
        try:
            return {key: LIMIT_KEYS[key](entries[key]) for key in entries if key in LIMIT_KEYS}
        except UsageError as error:
            section = "" if name == "limits" else f"[{name}]: "
            raise UsageError(section + error.cause, error.remedy) from None

    def by_name(kind: str) -> dict[str, dict[str, Any]]:
        sections = _section(limits.pop(kind, {}), f"limits.{kind}.NAME")
        if loose := next((key for key in sections if not isinstance(sections[key], dict)), None):
            raise UsageError(
                f"{loose} is for no one", f"put it below a line like [limits.{kind}.NAME]"
            )
        return {name: parse(each, f"limits.{kind}.{name}") for name, each in sections.items()}

    groups, users = by_name("groups"), by_name("users")
    return Rules(Limits(**parse(limits, "limits")), groups, users)


def _section(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{name} is a section", f"write [{name}] on a line of its own")
    return value


def _parse_toml(content: bytes) -> dict[str, Any]:
    import tomllib

    try:
        text = content.decode("utf-8-sig")
        for number, line in enumerate(text.split("\n"), 1):
            if line.count(".") > _MOST_DOTS_IN_A_LINE and not line.lstrip().startswith("#"):
                raise UsageError(
                    f"line {number} has over {_MOST_DOTS_IN_A_LINE} dots", "shorten it"
                )
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text", "save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{error}", 'write lines like policy = "pack"') from None


def _check_unknown_top_key(key: str, value: object) -> Problem:
    if key in LIMIT_KEYS and not isinstance(value, dict):
        raise UsageError(f"{key} is a limit", "put it below the line [limits]")
    if key in _KINDS_OF_ACCOUNT and isinstance(value, dict):
        raise UsageError(f"[{key}] belongs to the limits", f"write [limits.{key}.NAME]")
    if key == "gpuselect":
        raise UsageError("the only section is [limits]", "remove the line [gpuselect]")
    name = f"section [{key}]" if isinstance(value, dict) else f"key {key!r}"
    return _warning_unless_mistyped(name, nearest(key, [*TOP_KEYS, "limits"]))


def _check_unknown_limit(key: str, value: object, section: str) -> Problem:
    if isinstance(value, dict) and section != "limits":
        kind, _, name = section.removeprefix("limits.").partition(".")
        raise UsageError("a name with a dot needs quotes", f'write [limits.{kind}."{name}.{key}"]')
    if key in TOP_KEYS:
        raise UsageError(f"{key} is not a limit", "move it above the line [limits]")
    known = _KINDS_OF_ACCOUNT if isinstance(value, dict) else LIMIT_KEYS
    return _warning_unless_mistyped(f"key {key!r} in [{section}]", nearest(key, known))


def _warning_unless_mistyped(name: str, meant: str | None) -> Problem:
    """A mistyped key is refused. Any other may be from a later release, which is no fault."""
    if meant:
        raise UsageError(f"unknown {name}", f"did you mean {meant!r}?")
    return Problem(
        f"the unknown {name} is ignored", "remove it, or upgrade gpuselect if it is a newer one"
    )


# Where a user's submitted jobs are kept. Every command looks there, to restart a dispatcher.

JOBS_VARIABLE = "GPUSELECT_JOBS_DIR"
# The subfolder with an empty file, CONTEXT.SUBMISSION, for each submission that has work left.
UNFINISHED = "unfinished"
# The jobs folder, inside this one, of the jobs that other machines have sent here.
FROM_OTHER_HOSTS = "from-other-hosts"


def jobs_root(environment: Mapping[str, str]) -> str:
    if chosen := environment.get(JOBS_VARIABLE):
        return os.path.abspath(os.path.expanduser(chosen))
    state = environment.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.join(environment.get("HOME") or os.path.expanduser("~"), ".local", "state")
    return os.path.join(state, "gpuselect")


def jobs_path(environment: Mapping[str, str]) -> str:
    """Hosts often share a home folder, so each has its own subfolder."""
    return os.path.join(jobs_root(environment), os.uname().nodename.replace("/", "_") or "host")


def has_unfinished_jobs() -> bool:
    path = os.path.join(jobs_path(os.environ), UNFINISHED)
    try:
        # Under `sudo`, HOME may still be another user's, whose jobs must not run as root.
        return os.stat(path).st_uid == os.geteuid() and bool(os.listdir(path))
    except OSError:
        return False
