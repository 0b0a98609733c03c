"""Stand-in NVML and CUDA libraries, which the real bindings load from LD_LIBRARY_PATH.

The loader reads that variable at start-up, so only child processes see the stand-ins.
"""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from uuid import uuid4

MIB, GIB = 2**20, 2**30
_SOURCES = Path(__file__).parent
_SWITCH = _WHOLE = _UNKNOWN_SIZE = -1

# An A100's answers to cuDeviceGetAttribute, by CUdevice_attribute number.
_ATTRIBUTES = {
    1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535, 8: 49152, 9: 65536,
    10: 32, 11: 2**31 - 1, 12: 65536, 13: 1410000, 14: 512, 15: 1, 16: 108, 17: 0, 18: 0, 19: 1,
    21: 131072, 22: 131072, 23: 65536, 24: 16384, 25: 16384, 26: 16384, 27: 32768, 28: 32768,
    29: 2048, 30: 512, 31: 1, 32: 1, 34: 0, 35: 0, 36: 1593000, 37: 5120, 38: 40 * MIB, 39: 2048,
    40: 3, 41: 1, 42: 32768, 43: 2048, 50: 0, 81: 167936, 82: 65536, 83: 1, 84: 0, 90: 1, 95: 1,
    96: 1, 97: 166912, 106: 32, 115: 1,
}  # fmt: skip


def build(folder: Path) -> Path:
    """Compile both libraries into the folder, and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    for library, pattern in {"libnvidia-ml.so.1": "nvml*.c", "libcuda.so.1": "cuda*.c"}.items():
        sources = [_SOURCES / "state.c", _SOURCES / "live.c", *sorted(_SOURCES.glob(pattern))]
        flags = ["-shared", "-fPIC", "-Wall", "-pthread", f"-Wl,-soname,{library}"]
        subprocess.run(["cc", *flags, "-o", folder / library, *sources, "-ldl"], check=True)
    return folder


@dataclass
class Card:
    """A GPU or a MIG slice. Sizes are bytes."""

    name: str = "Stand-in A100"
    capability: tuple[int, int] = (8, 0)
    total: int = 80 * GIB
    reserved: int = 512 * MIB
    # In use beyond the listed processes.
    used: int = 0
    utilization: int = 0
    compute_mode: int = 0
    # All three hold (pid, bytes or None).
    processes: list = field(default_factory=list)
    graphics: list = field(default_factory=list)
    mps_clients: list = field(default_factory=list)
    # "lost" or "forbidden".
    fault: str | None = None
    # Among memory, memory_v2, utilization, processes, capability, compute_mode, nvlink, fields,
    # topology, affinity, mig, ecc, remapped_rows and retired_pages.
    unsupported: set = field(default_factory=set)
    cpus: Iterable[int] | None = None
    # Peer index -> links. Naming a pair on either card is enough, as for `pcie`.
    nvlinks: dict = field(default_factory=dict)
    nvswitch: int = 0
    # Peer index -> NVML's common-ancestor level.
    pcie: dict = field(default_factory=dict)
    # Cards, with None for a gap.
    slices: list = field(default_factory=list)
    # A slice's GPU instance, by default its place + 1. Slices in one instance share its memory.
    gpu_instance: int | None = None
    # CUDA's default order is by this, highest first.
    speed: int = 0
    # What making a context does: "error" or "hang".
    broken: str | None = None
    # A slice's prefix becomes MIG- when its card is made or saved.
    uuid: str = field(default_factory=lambda: f"GPU-{uuid4()}")
    # How long fetching its handle takes.
    attach_microseconds: int = 0
    # Uncorrected errors.
    ecc_errors: int = 0
    # Corrected, uncorrected, pending, failed.
    remapped_rows: tuple[int, int, int, int] = (0, 0, 0, 0)
    retired_pages_pending: bool = False
    recovery_action: int = 0
    # CUdevice_attribute number -> value, or None for one that the driver does not know.
    attributes: dict = field(default_factory=dict)

    def __post_init__(self):
        self.name_slices()

    def name_slices(self):
        for part in filter(None, self.slices):
            part.uuid = "MIG" + part.uuid[3:]


class Driver:
    """The machine that the stand-ins show. `init_error` is the status of nvmlInit.

    With `live`, NVML also lists the processes that use the stand-in CUDA, with their memory, and
    they can be checkpointed. While `hung` is saved as true, NVML's calls do not return.
    `hung_in` names single calls that hang: init, shutdown, or a topic of `Card.unsupported`.
    """

    def __init__(
        self,
        libraries: Path,
        state_file: Path,
        cards: list[Card],
        init_error: int = 0,
        live: bool = False,
        version: str = "580.65.06",
        hung: bool = False,
        hung_in: Iterable[str] = (),
        init_microseconds: int = 0,
    ):
        self.version = version
        self.hung = hung
        self.hung_in = hung_in
        self.init_microseconds = init_microseconds
        self._control_file = Path(f"{state_file}.nvidiactl")
        self._control_file.touch()
        # cuCheckpointProcessCheckpoint or cuCheckpointProcessRestore, which then does not finish.
        self.stalled = None
        # Whether the four steps of a checkpoint are offered without the calls that ask about one.
        self.steps_only = False
        self.cards = cards
        self.init_error = init_error
        self._state_file = state_file
        self._log = Path(f"{state_file}.calls")
        search_path = filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")])
        self.environment = {
            "LD_LIBRARY_PATH": os.pathsep.join(search_path),
            "STANDIN_STATE": str(state_file),
        }
        self._log.write_text("")
        self._log.chmod(0o666)
        if live:
            table = Path(f"{state_file}.live")
            table.write_bytes(bytes(2**16))
            table.chmod(0o666)
        self.save()

    def save(self) -> None:
        """Show the present `cards` to every process, running ones included."""
        lines = [
            {
                "init_error": self.init_error,
                "cards": len(self.cards),
                "version": self.version,
                "hung": self.hung,
                "hung_in": self.hung_in,
                "init_microseconds": self.init_microseconds,
                "stalled": self.stalled,
                "steps_only": self.steps_only,
            }
        ]
        for index, card in enumerate(self.cards):
            lines += self._describe(index, card)
        draft = Path(f"{self._state_file}.{uuid4()}")
        draft.write_text("".join(map(_format_line, lines)), errors="surrogateescape")
        # The libraries watch this time, and the file system's own clock ticks too slowly.
        os.utime(draft, ns=(time.time_ns(),) * 2)
        draft.replace(self._state_file)

    def calls(self) -> list[str]:
        """The slow or state-changing calls so far, by their C names.

        They are cuInit (once a process), cuDevicePrimaryCtxRetain (only when it makes a context),
        cuDevicePrimaryCtxReset, cuCheckpointProcessCheckpoint and cuCheckpointProcessRestore (as
        they begin), and NVML's topology, NVLink and affinity queries.
        """
        return self._log.read_text().split()

    def is_open_in(self, pid) -> bool:
        """Whether the process has NVML open, which would block a reset."""
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if descriptor.readlink() == self._control_file:
                    return True
        return False

    def _describe(self, index, card):
        card.name_slices()
        links, pcie = [_SWITCH] * card.nvswitch, []
        for place, peer in enumerate(self.cards):
            links += [place] * card.nvlinks.get(place, peer.nvlinks.get(index, 0))
            pcie.append(card.pcie.get(place, peer.pcie.get(index, 50)))
        yield _fields(card, index, _WHOLE) | {"links": links, "pcie": pcie}

        parts = [(place, part) for place, part in enumerate(card.slices) if part]
        for place, part in parts:
            instance = part.gpu_instance or place + 1
            sharers = [each for at, each in parts if (each.gpu_instance or at + 1) == instance]
            number = sharers.index(part)
            # In a mask, the card's own UUID means its first slice.
            aliases = [f"MIG-{card.uuid}/{instance}/{number}"] + [card.uuid] * (
                place == parts[0][0]
            )
            inherited = {"fault": part.fault or card.fault, "speed": card.speed, "pcie": pcie}
            yield (
                _fields(part, index, place)
                | inherited
                | {
                    "aliases": aliases,
                    "gpu_instance": instance,
                    "compute_instance": number,
                    "free": _free(part, sharers),
                }
            )


def _free(card, sharers):
    lists = (each for part in sharers for each in (part.processes, part.graphics, part.mps_clients))
    held = sum(size or 0 for size in dict(chain.from_iterable(lists)).values())
    return max(0, card.total - card.reserved - card.used - held)


def _fields(card, index, place):
    bus = 0x10 + index
    major, minor = card.capability
    attributes = _ATTRIBUTES | {20: card.compute_mode, 33: bus, 75: major, 76: minor}
    known = [pair for pair in (attributes | card.attributes).items() if pair[1] is not None]
    return {
        "index": index,
        "slice": place,
        **vars(card),
        "bus": bus,
        "major": major,
        "minor": minor,
        "free": _free(card, [card]),
        "mps_clients": _flatten(card.mps_clients),
        "processes": _flatten(card.processes),
        "graphics": _flatten(card.graphics),
        "slices": len(card.slices),
        "nvlinks": None,
        "attributes": _flatten(known),
    }


def _flatten(pairs):
    return chain.from_iterable((key, _UNKNOWN_SIZE if n is None else n) for key, n in pairs)


def _format_line(fields):
    return "".join(f"\t{key}={_format(value)}" for key, value in fields.items()) + "\t\n"


def _format(value):
    if value is None or isinstance(value, str):
        return value or ""
    return " ".join(map(_format, value)) if isinstance(value, Iterable) else str(int(value))
