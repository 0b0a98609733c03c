"""The table of features: the modules that a plain claim does not need, and so never imports.

`features.waiting` imports that module when it is first used. This is the only way from the core to
a feature, and from a lower level to a higher one. To add a feature, give it a row in both lists.
"""

# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING

# For the type checker and the layer check.
if TYPE_CHECKING:
    from gpuselect._base import helpers
    from gpuselect._claims import harm, launchers, seats, waiting, wording
    from gpuselect._commands import shell_lines
    from gpuselect._devices import amd, builds, described, locality, opencl, properties
    from gpuselect._devices.nvidia import backend as nvidia
    from gpuselect._devices.nvidia import cards, nvml
    from gpuselect._devices.nvidia import reports as nvidia_reports
    from gpuselect._history import logs as history_logs
    from gpuselect._hosts import ssh
    from gpuselect._mps import control as mps_control
    from gpuselect._mps import server as mps_server
    from gpuselect._pausing import job as pausable_job
    from gpuselect._pausing import keeper
    from gpuselect._pausing import python_claims as python_pausing
    from gpuselect._pinning import allocators, async_hold, budgets, placement, protection
    from gpuselect._ranks import collective, reporter
    from gpuselect._scheduling import preemption, rank_map
    from gpuselect._store import pausing as paused_files
    from gpuselect._store import waiters
    from gpuselect._supervisor import attaching, limits
    from gpuselect._supervisor import start as supervisor_start

MODULES = {
    "helpers": "_base.helpers",
    "harm": "_claims.harm",
    "launchers": "_claims.launchers",
    "seats": "_claims.seats",
    "waiting": "_claims.waiting",
    "wording": "_claims.wording",
    "shell_lines": "_commands.shell_lines",
    "amd": "_devices.amd",
    "builds": "_devices.builds",
    "described": "_devices.described",
    "locality": "_devices.locality",
    "nvidia": "_devices.nvidia.backend",
    "cards": "_devices.nvidia.cards",
    "nvml": "_devices.nvidia.nvml",
    "nvidia_reports": "_devices.nvidia.reports",
    "opencl": "_devices.opencl",
    "properties": "_devices.properties",
    "history_logs": "_history.logs",
    "ssh": "_hosts.ssh",
    "mps_control": "_mps.control",
    "mps_server": "_mps.server",
    "pausable_job": "_pausing.job",
    "keeper": "_pausing.keeper",
    "python_pausing": "_pausing.python_claims",
    "allocators": "_pinning.allocators",
    "async_hold": "_pinning.async_hold",
    "budgets": "_pinning.budgets",
    "placement": "_pinning.placement",
    "protection": "_pinning.protection",
    "collective": "_ranks.collective",
    "reporter": "_ranks.reporter",
    "preemption": "_scheduling.preemption",
    "rank_map": "_scheduling.rank_map",
    "paused_files": "_store.pausing",
    "waiters": "_store.waiters",
    "attaching": "_supervisor.attaching",
    "limits": "_supervisor.limits",
    "supervisor_start": "_supervisor.start",
}

# What a waiter, or a process that guards a job, may come to need.
_NEEDED_LATER = (
    "attaching",
    "budgets",
    "harm",
    "helpers",
    "history_logs",
    "locality",
    "paused_files",
    "placement",
    "preemption",
    "protection",
    "seats",
    "waiting",
)


def preload() -> None:
    """Import early what a long-lived process would otherwise import only when it needs it.

    By then an upgrade may have removed those files for a moment, or replaced them with ones that do
    not fit the rest.
    """
    for name in _NEEDED_LATER:
        import_module(f"gpuselect.{MODULES[name]}")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in MODULES:
            raise AttributeError(f"gpuselect has no feature {name!r}")
        module = globals()[name] = import_module(f"gpuselect.{MODULES[name]}")
        return module
