"""`hydra/launcher=gpuselect`, which runs a multirun as a sweep.

Every Hydra program imports this module, so it imports gpuselect only when it launches.
"""

import contextlib
import io
import logging
import os
import pickle
import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

if TYPE_CHECKING:
    from gpuselect import SubmittedJob

_KEYWORDS = """after after_any arch backend bind_cpu bind_memory bind_nic enforce exclude gpus hosts
    idle ids jobs label machine memory min_cc min_free mps name only pause_idle policy preemptible
    prefer priority requeue reservation retries time timeout verify wait"""
_NODE = {"_target_": "hydra_plugins.gpuselect_launcher.GpuSelectLauncher", "_convert_": "all"}
# Hydra runs this module at each search for plugins, and warns of a name that is stored twice.
if "gpuselect.yaml" not in ConfigStore.instance().repo.get("hydra", {}).get("launcher", {}):
    ConfigStore().store("gpuselect", _NODE | dict.fromkeys(_KEYWORDS.split()), "hydra/launcher")


class GpuSelectLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        self._options = {key: value for key, value in options.items() if value is not None}

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._function, self._config = hydra_context, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from gpuselect._base.interrupts import uninterrupted
        from gpuselect._sweeps.handles import cancel_sweep, submit_all

        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        tasks = [self._store(each, n) for n, each in enumerate(job_overrides, initial_job_idx)]
        options = {"label": self._config.hydra.job.name, **self._options, "wait": False}
        jobs: list[SubmittedJob] = []
        try:
            with uninterrupted():
                jobs = submit_all(map(_command, tasks), **options) if tasks else []
            for job, overrides in zip(jobs, job_overrides, strict=True):
                logging.getLogger(__name__).info(
                    "gpuselect job %s: %s", job.id, " ".join(overrides)
                )
            return list(map(_result, jobs, tasks, job_overrides))
        except KeyboardInterrupt:
            if jobs:
                cancel_sweep(jobs)
            raise

    def _store(self, overrides: Sequence[str], number: int) -> Path:
        """Write the job's task into Hydra's folder for it."""
        import cloudpickle

        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        # The folder's name may refer to the job's own configuration.
        earlier = HydraConfig.instance().cfg
        HydraConfig.instance().set_config(config)
        folder = Path(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir)).absolute()
        HydraConfig.instance().cfg = earlier
        folder.mkdir(parents=True, exist_ok=True)
        main = vars(sys.modules["__main__"])
        identity = {key: main.get(key) for key in ("__file__", "__package__", "__spec__")}
        script = (identity, sys.path, sys.argv)
        task = (self._function, config, self._context, Singleton.get_state())
        # Two sweeps that start in the same second get the same folders.
        path = folder / f".gpuselect-{os.urandom(8).hex()}.task"
        path.write_bytes(pickle.dumps(script) + cloudpickle.dumps(task))
        return path


def _command(task: Path) -> str:
    # The output still reaches the job's log, where `jobs` and `memory=auto` look for its error.
    program = shlex.join([sys.executable, "-P", "-m", __name__, str(task)])
    return f"{program} 2>&1 | tee -a {shlex.quote(str(task.with_name('gpuselect.log')))}"


def _result(job: "SubmittedJob", task: Path, overrides: Sequence[str]) -> JobReturn:
    job.wait()
    path = task.with_suffix(".result")
    stored: JobReturn | None = pickle.loads(path.read_bytes()) if path.exists() else None
    # A job that was ended may have returned a value all the same, from a part of its work.
    if stored and job.state == ("done" if stored.status == JobStatus.COMPLETED else "failed"):
        return stored
    cause = job.error or f"it exited with {job.exit_status}, and returned nothing"
    error = RuntimeError(f"gpuselect job {job.id} is {job.state}: {cause}; see {job.log}")
    return JobReturn(list(overrides), status=JobStatus.FAILED, _return_value=error)


def _run_task(task: Path) -> int:
    """In the job's own process. Returns its exit status."""
    import cloudpickle

    # A trainer such as Lightning's may start this command again for its further ranks.
    path = task.with_suffix(".rank" if "LOCAL_RANK" in os.environ else ".result")
    path.unlink(missing_ok=True)
    with task.open("rb") as file:
        script = _import_script(*pickle.load(file))
        function, config, context, singletons = pickle.load(file)
    # Configurations and loaders' workers find classes there, such as `__main__.Model`.
    vars(script).update(getattr(function, "__globals__", {}) | {"__name__": script.__name__})
    sys.modules["__main__"] = script
    cloudpickle.register_pickle_by_value(script)
    setup_globals()
    Singleton.set_state(singletons)
    result = run_job(function, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    if has_failed := result.status != JobStatus.COMPLETED:
        error = result._return_value
        traceback.print_exception(error)
        error.add_note("".join(["In the job:\n", *traceback.format_tb(error.__traceback__)]))
    try:
        content = _pickle_for_host(result)
        # Many exceptions can be pickled, but not loaded.
        pickle.loads(content)
    except Exception as problem:
        # The work is not lost for that, and most sweepers ignore the value.
        print(f"gpuselect: Hydra will not get the job's own result: {problem}", file=sys.stderr)
        result.return_value = RuntimeError(repr(result._return_value)) if has_failed else None
        content = _pickle_for_host(result)
    (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(content)
    draft.replace(path)
    return int(has_failed)


def _pickle_for_host(result: JobReturn) -> bytes:
    """Loading a GPU's array would put the launcher on a GPU that it has not claimed."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            is_array = hasattr(type(value), "__cuda_array_interface__")
            if not (is_array and getattr(value, "is_cuda", True)):
                return super().reducer_override(value)
            # These are the ways of PyTorch, CuPy and JAX.
            way = next(name for name in ("cpu", "get", "__array__") if hasattr(value, name))
            return getattr(value, way)().__reduce_ex__(pickle.DEFAULT_PROTOCOL)

    Pickler(file := io.BytesIO()).dump(result)
    return file.getvalue()


def _import_script(identity: dict[str, Any], path: list[str], arguments: list[str]) -> ModuleType:
    """As multiprocessing does, so that the script's imports and settings apply in the job too."""
    from unittest.mock import patch

    script = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
    vars(script).update(identity)
    sys.path[:], file = path, identity["__file__"] or ""
    # A script that calls its main function at its top would launch the sweep again.
    stop = patch.object(sys.modules["hydra.main"], "_run_hydra", side_effect=SystemExit)
    with stop, patch("sys.argv", arguments), contextlib.suppress(SystemExit):
        if os.path.isfile(file):
            exec(compile(Path(file).read_bytes(), file, "exec"), vars(script))
    return script


if __name__ == "__main__":
    sys.exit(_run_task(Path(sys.argv[1])))
