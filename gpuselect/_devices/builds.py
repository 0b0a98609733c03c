"""Which GPUs can run a program, from the cubins and PTX that it was built with."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gpuselect._base.errors import UsageError
from gpuselect._devices.gpu import TEGRA, Capability, CapabilityLike, parse_capability

Kind = Literal["cubin", "ptx"]

_ENTRY = re.compile(r"(sm|compute)?_?(\d{1,2}\.\d|\d{2,3})([af]?)(\+ptx|-real|-virtual)?")
_GFX = re.compile(r"(gfx(?:[0-9]{2,3}[0-9a-f]|[0-9-]+-generic))(:[a-z]+[+-])*")
_RENAMED = {Capability(10, 1): Capability(11, 0)}
# The chips that each of LLVM's generic AMD targets runs on.
_GFX_FAMILIES = {
    "gfx9-generic": r"gfx90[02469c]",
    "gfx9-4-generic": r"gfx9(42|50)",
    "gfx10-1-generic": r"gfx101.",
    "gfx10-3-generic": r"gfx103.",
    "gfx11-generic": r"gfx11[05].",
    "gfx12-generic": r"gfx120.",
}
_SPELLING = "write it like sm_80,compute_90, '8.0;9.0+PTX' or gfx90a"


class Target(NamedTuple):
    """One cubin, or one piece of PTX."""

    capability: Capability
    kind: Kind
    # "a" for this capability alone, "f" for its family, or "".
    suffix: str

    def runs_on(self, capability: Capability) -> bool:
        built, wanted = (_RENAMED.get(each, each) for each in (self.capability, capability))
        if self.kind == "ptx" and not self.suffix:
            # PTX for 10.1 is older than 10.3, though the chip now has a higher number.
            return wanted >= self.capability
        # Machine code for a Tegra chip and for other GPUs is not interchangeable.
        if self.suffix == "a" or built in TEGRA or wanted in TEGRA:
            return wanted == built
        return wanted >= built and wanted.major == built.major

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
                "the list of architectures is empty, as in a build without CUDA", _SPELLING
            )
        amd = {entry: match[1] for entry in entries if (match := _GFX.fullmatch(entry.lower()))}
        nvidia = (target for entry in entries if entry not in amd for target in _parse(entry))
        self.targets = tuple(sorted(set(nvidia)))
        self._gfx_targets = tuple(sorted(set(amd.values())))

    def runs_on(self, capability: CapabilityLike | None) -> bool:
        """Whether a GPU of this capability or gfx target finds a kernel image. False for None."""
        if capability is None:
            return False
        if chip := _GFX.fullmatch(str(capability).strip().lower()):
            return any(
                re.fullmatch(_GFX_FAMILIES.get(each, each), chip[1]) for each in self._gfx_targets
            )
        wanted = parse_capability(capability)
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
            raise UsageError(f"{kind!r} is not a kind of code", "choose 'cubin' or 'ptx'")
        lowest = [parse_capability(bound) for bound in (at, at_least) if bound is not None]
        highest = [parse_capability(bound) for bound in (at, at_most) if bound is not None]
        return any(
            kind in (target.kind, None)
            and all(target.capability >= bound for bound in lowest)
            and all(target.capability <= bound for bound in highest)
            for target in self.targets
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Build) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return ",".join(map(str, (*self.targets, *self._gfx_targets)))

    def __repr__(self) -> str:
        return f"Build({str(self)!r})"


def runs_on(arch_list: str | Iterable[str] | Build, capability: CapabilityLike | None) -> bool:
    """Whether a program built for these architectures runs on a GPU of this capability."""
    return Build(arch_list).runs_on(capability)


def _parse(entry: str) -> list[Target]:
    match = _ENTRY.fullmatch(entry.lower())
    if not match:
        raise UsageError(f"{entry!r} is not a GPU architecture", _SPELLING)
    prefix, number, suffix, ending = match.groups()
    kinds: list[Kind] = ["ptx" if prefix == "compute" or ending == "-virtual" else "cubin"]
    if ending == "+ptx":
        kinds.append("ptx")
    return [Target(parse_capability(number), kind, suffix) for kind in kinds]
