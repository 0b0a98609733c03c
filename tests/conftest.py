"""Every test gets its own claims folder, a clean environment, and its processes ended after it."""

import gc
import os
import re
import shutil
import signal
import sysconfig
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gpuselect._base.messages import say_once
from tests import standin, support, warm_commands
from tests.mpi import mpi, mpich, ompi  # noqa: F401
from tests.standin.sysfs import Sysroot

pytest.register_assert_rewrite("tests.mps_checks")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# All else that the developer has exported stays out, as PYTHONUNBUFFERED would hide a buffered log.
_KEPT = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TMPDIR|PYTHON(PATH|PYCACHEPREFIX)|LD_LIBRARY_PATH|CUDA_(HOME|PATH)"
    r"|(OCL|PYTEST|OMPI_MCA|PRTE_MCA|PMIX_MCA)_.*"
)


def pytest_configure():
    # `nohup` and `&` ignore these signals. Jobs would inherit that, but they inherit no handler.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(
                number, signal.default_int_handler if number == signal.SIGINT else lambda *_: None
            )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection loads stays for good, so searching it for garbage would be wasted."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def claims_dir(tmp_path, monkeypatch):
    for name in [name for name in os.environ if not _KEPT.fullmatch(name)]:
        monkeypatch.delenv(name)
    config = tmp_path / "site.toml"
    config.touch()
    monkeypatch.setenv("GPUSELECT_CONFIG", str(config))
    monkeypatch.setenv("GPUSELECT_DIR", str(tmp_path / "claims"))
    monkeypatch.setenv("GPUSELECT_JOBS_DIR", str(tmp_path / "jobs"))
    # A pytest that a test starts would otherwise spend its time deleting earlier runs' files.
    monkeypatch.setenv("PYTEST_DEBUG_TEMPROOT", str(tmp_path))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    # NumPy's threads would otherwise spin for 0.1 s in each process that imports it.
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    say_once.cache_clear()
    yield tmp_path / "claims"
    support.end_jobs()


@pytest.fixture(autouse=True)
def _without_real_gpus(request, claims_dir, monkeypatch):
    """Beside real GPUs, a described machine's masks would hide every GPU."""
    if os.path.exists("/dev/nvidiactl") and not request.node.get_closest_marker("gpu"):
        request.getfixturevalue("driver")([])
        monkeypatch.setenv("GPUSELECT_SYSROOT", str(claims_dir.with_name("root")))
        monkeypatch.setattr("gpuselect._devices.described._real_backend", lambda: None)


@pytest.fixture(autouse=True)
def _without_warm_forks(request, monkeypatch):
    if any(map(request.node.get_closest_marker, ("afresh", "gpu", "recipe"))):
        monkeypatch.setattr(warm_commands, "ENABLED", False)


@pytest.fixture(scope="session")
def standin_libraries(tmp_path_factory):
    folder = standin.build(tmp_path_factory.mktemp("standin"))
    warm_commands.LIBRARIES.add(str(folder))
    return folder


@pytest.fixture
def driver(standin_libraries, tmp_path, monkeypatch):
    """driver(cards) gives child processes a machine with these cards, through the real bindings."""

    def install(cards, **options):
        installed = standin.Driver(standin_libraries, tmp_path / "driver.state", cards, **options)
        for name, value in installed.environment.items():
            monkeypatch.setenv(name, value)
        return installed

    return install


@pytest.fixture
def machine(monkeypatch):
    """machine(name) puts this process and its children on a described machine."""
    return lambda name: monkeypatch.setenv("GPUSELECT_MACHINE", str(name))


@pytest.fixture
def python():
    return support.python


@pytest.fixture
def one_gpu(machine, tmp_path):
    path = tmp_path / "one-gpu.json"
    path.write_text('{"gpus": [{"uuid": "GPU-1", "memory_total": "24G", "memory_free": "24G"}]}')
    machine(path)
    return path


@pytest.fixture
def public(monkeypatch):
    """A folder that every account can reach, with the claims and an empty configuration."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o755)
    (folder / "site.toml").touch()
    (folder / "claims").mkdir()
    (folder / "claims").chmod(0o1777)
    monkeypatch.setenv("GPUSELECT_CONFIG", str(folder / "site.toml"))
    monkeypatch.setenv("GPUSELECT_DIR", str(folder / "claims"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def in_namespaces():
    """What to put before a command to give it PIDs and mounts of its own, as a container has."""
    prefix = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    prefix += ["--map-root-user"] if os.geteuid() else []
    if not shutil.which("unshare") or support.run(*prefix, "true").returncode:
        pytest.skip("this system does not allow new namespaces")
    return prefix


@pytest.fixture
def sysroot(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSELECT_SYSROOT", str(tmp_path / "root"))
    return Sysroot(tmp_path / "root")
