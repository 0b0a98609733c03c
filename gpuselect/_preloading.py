"""Importing early what a long-lived process would otherwise import only when it needs it.

By then an upgrade may have removed those files for a moment, or replaced them with ones that do
not fit the rest.
"""

from importlib import import_module

_IMPORTED_LATE = (
    "gpuselect._accounts",
    "gpuselect._claims.leftovers",
    "gpuselect._claims.lookup",
    "gpuselect._claims.repeats",
    "gpuselect._claims.strangers",
    "gpuselect._claims.needs",
    "gpuselect._claims.waiting",
    "gpuselect._pinning.guarding",
    "gpuselect._pinning.limits.variables",
    "gpuselect._pinning.memory_policy",
    "gpuselect._pinning.placement",
    "gpuselect._scheduling.circles",
    "gpuselect._scheduling.drains",
    "gpuselect._scheduling.forecast",
    "gpuselect._scheduling.gang",
    "gpuselect._scheduling.preemption",
    "gpuselect._scheduling.slices",
    "gpuselect._store.history_files",
    "gpuselect._store.pausing",
    "gpuselect._store.saved_history",
)


def preload() -> None:
    for name in _IMPORTED_LATE:
        import_module(name)
