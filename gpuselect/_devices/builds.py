"""Which GPUs can run a program, from the cubins and PTX that it was built with."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gpuselect._devices.capability import Capability, CapabilityLike, parse_capability
from gpuselect._errors import UsageError

Kind = Literal["cubin", "ptx"]

_ENTRY = re.compile(r"(sm|compute)?_?(\d{1,2}\.\d|\d{2,3})([af]?)(\+ptx|-real|-virtual)?")
_SPELLING = "write it like sm_80,compute_90 or '8.0;9.0+PTX'"


class Target(NamedTuple):
    """One cubin, or one piece of PTX."""

    capability: Capability
    kind: Kind
    # "a" for this capability alone, "f" for its family, or "".
    suffix: str

    def runs_on(self, capability: Capability) -> bool:
        if self.suffix == "a":
            return capability == self.capability
        if self.kind == "ptx" and not self.suffix:
            return capability >= self.capability
        return capability >= self.capability and capability.major == self.capability.major

    def __str__(self) -> str:
        prefix = "sm" if self.kind == "cubin" else "compute"
        return f"{prefix}_{self.capability.major}{self.capability.minor}{self.suffix}"


class Build:
    """A program's targets, as torch.cuda.get_arch_list() or TORCH_CUDA_ARCH_LIST gives them."""

    def __init__(self, arch_list: "str | Iterable[str] | Build") -> None:
        if not isinstance(arch_list, str) and isinstance(arch_list, Iterable):
            text = ",".join(map(str, arch_list))
        else:
            text = str(arch_list)
        entries = re.findall(r"[^,;\s]+", text)
        if not entries:
            raise UsageError(
                f"the list of architectures is empty, as in a build without CUDA; {_SPELLING}"
            )
        self.targets = tuple(sorted({target for entry in entries for target in _parse(entry)}))

    def runs_on(self, capability: CapabilityLike | None) -> bool:
        """Whether a GPU of this capability finds a kernel image. False if it is unknown."""
        if capability is None:
            return False
        wanted = _as_capability(capability)
        return any(target.runs_on(wanted) for target in self.targets)

    def has(
        self,
        kind: Kind | None = None,
        *,
        at: CapabilityLike | None = None,
        at_most: CapabilityLike | None = None,
        at_least: CapabilityLike | None = None,
    ) -> bool:
        """Whether it holds a "cubin", "ptx" or (by default) either, within all the given bounds."""
        if kind not in ("cubin", "ptx", None):
            raise UsageError(f"{kind!r} is not a kind of code; choose 'cubin' or 'ptx'")
        lowest = [_as_capability(bound) for bound in (at, at_least) if bound is not None]
        highest = [_as_capability(bound) for bound in (at, at_most) if bound is not None]
        return any(
            kind in (target.kind, None)
            and all(target.capability >= bound for bound in lowest)
            and all(target.capability <= bound for bound in highest)
            for target in self.targets
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Build) and self.targets == other.targets

    def __hash__(self) -> int:
        return hash(self.targets)

    def __str__(self) -> str:
        return ",".join(map(str, self.targets))

    def __repr__(self) -> str:
        return f"Build({str(self)!r})"


def runs_on(arch_list: str | Iterable[str] | Build, capability: CapabilityLike | None) -> bool:
    """Whether a program built for these architectures runs on a GPU of this capability."""
    return Build(arch_list).runs_on(capability)


def _as_capability(value: CapabilityLike) -> Capability:
    return value if isinstance(value, Capability) else parse_capability(value)


def _parse(entry: str) -> list[Target]:
    match = _ENTRY.fullmatch(entry.lower())
    if not match:
        raise UsageError(f"{entry!r} is not a GPU architecture; {_SPELLING}")
    prefix, number, suffix, ending = match.groups()
    kinds: list[Kind] = ["ptx" if prefix == "compute" or ending == "-virtual" else "cubin"]
    if ending == "+ptx":
        kinds.append("ptx")
    return [Target(parse_capability(number), kind, suffix) for kind in kinds]
