import json
import os
import threading
from pathlib import Path

import pytest

from gpuselect._base.config import described_machine
from gpuselect._base.errors import ok
from gpuselect._cli import doctor
from gpuselect._cli import doctor as checks
from gpuselect._devices.backend import find_backend
from gpuselect._store import privacy
from gpuselect._store.privacy import Mount
from tests.accounts import as_user, needs_root
from tests.standin import Card
from tests.support import cli, python_job, run


def problems(result, check):
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == any(each["level"] == "fault" for each in findings)
    assert all(each["remedy"] for each in findings if each["level"] != "ok")
    assert "folder" in {each["check"] for each in findings}
    return [
        "{level}: {text}; {remedy}".format(**each)
        for each in findings
        if each["check"] == check and each["level"] != "ok"
    ]


@pytest.fixture
def examine(tmp_path):
    """The doctor with no mpirun on PATH, which saves a second."""
    folder = tmp_path / "bin"
    folder.mkdir()
    script = run("sh", "-c", "command -v gpuselect").stdout.strip()
    return lambda **environment: run(script, "doctor", "--json", PATH=folder, **environment)


def check_folder():
    return checks.check_folder(find_backend(None, described_machine()))


def here(check):
    return ["{}: {}; {}".format(*each) for each in check() if each.level != "ok"]


def test_a_healthy_machine(driver, claims_dir):
    gpus = driver([Card(), Card(unsupported={"ecc", "remapped_rows", "retired_pages", "fields"})])
    result = cli("doctor")
    assert result.returncode == 0, result.stdout
    for part in ("sees 2 GPUs", "GPU 0-1: no fault", "mpi4py uses Open MPI", "0 faults"):
        assert part in " ".join(result.stdout.split())
    assert "cuDevicePrimaryCtxRetain" not in gpus.calls() and not claims_dir.exists()


@pytest.mark.parametrize(("error", "words"), [(9, "no NVIDIA driver"), (18, "differ in version")])
def test_a_broken_driver_is_said_once(driver, examine, error, words):
    driver([Card()], init_error=error)
    result = examine()
    assert result.stdout.count(words) == 1 and words in problems(result, "driver")[0]


def test_a_cuda_library_that_does_not_load(driver, examine, tmp_path):
    driver([Card()])
    (tmp_path / "libcuda.so.1").symlink_to(
        Path(os.environ["LD_LIBRARY_PATH"].split(":")[0], "libnvidia-ml.so.1")
    )
    result = examine(LD_LIBRARY_PATH=f"{tmp_path}:{os.environ['LD_LIBRARY_PATH']}")
    assert problems(result, "library")[0].startswith("fault: CUDA does not start")


def test_unhealthy_gpus(driver, examine):
    sick = {
        "fault: GPU 0: lost": Card(fault="lost"),
        "warning: GPU 1: it has had 2 uncorrected ECC errors, so it is offered last": Card(
            ecc_errors=2
        ),
        "fault: GPU 2: a bad memory row": Card(remapped_rows=(0, 1, 0, 1)),
        "warning: GPU 3: a memory row waits": Card(remapped_rows=(0, 1, 1, 0)),
        "warning: GPU 4: a memory page waits": Card(retired_pages_pending=True),
        "fault: GPU 5: the driver asks for recovery (action 2); reboot": Card(recovery_action=2),
        "warning: GPU 6: forbidden": Card(fault="forbidden"),
        "warning: GPU 7: its compute mode is prohibited": Card(compute_mode=2),
    }
    driver(list(sick.values()))
    for found, start in zip(problems(examine(), "gpus"), sick, strict=True):
        assert found.startswith(start)


def test_many_faults_are_all_reported(machine, examine, claims_dir):
    machine("dgx-a100")
    Path(os.environ["GPUSELECT_CONFIG"]).write_text('polcy = "pack"')
    claims_dir.touch()
    result = examine(CUDA_VISIBLE_DEVICES="0,0", LOCAL_RANK="x")
    assert "hides every GPU" in problems(result, "mask")[0]
    assert "LOCAL_RANK is 'x'" in problems(result, "launcher")[0]
    assert "did you mean 'policy'" in problems(result, "config")[0]
    assert problems(result, "folder")[-1].startswith(f"fault: {claims_dir}")


def test_warnings_alone_do_not_fail(machine, examine):
    machine("workstation")
    Path(os.environ["GPUSELECT_CONFIG"]).write_text("mail_to = 'root'")
    result = examine(CUDA_VISIBLE_DEVICES="0,7,1", LOCAL_RANK="1")
    cut_short, order = problems(result, "mask")
    assert "only as GPU 0" in cut_short and "PCI_BUS_ID" in order
    assert "unset LOCAL_RANK" in problems(result, "launcher")[0]
    assert "unknown key 'mail_to' is ignored" in " ".join(result.stdout.split())
    assert result.returncode == 0


@pytest.mark.parametrize("entry", ["9", "GPU-ffff"])
def test_an_exclusion_that_names_no_gpu_is_a_fault(machine, examine, entry):
    machine("workstation")
    Path(os.environ["GPUSELECT_CONFIG"]).write_text(f'exclude = [1, "{entry}"]')
    result = examine()
    assert f"exclude names {entry.lower()}," in problems(result, "exclude")[0]
    assert result.returncode == 1


def test_a_check_that_crashes_or_hangs_keeps_what_it_found(monkeypatch):
    def crashes():
        yield ok("first")
        raise KeyError("surprise")

    assert [each.level for each in doctor._run("x", crashes)] == ["ok", "fault"]
    monkeypatch.setattr(doctor, "_PATIENCE", 0.01)
    answered = threading.Event()
    (finding,) = doctor._run("driver", lambda: answered.wait() and [])
    answered.set()
    assert finding.level == "fault" and "no answer" in finding.text


@pytest.mark.parametrize(
    ("script", "words"),
    [("exit 1", "--version` fails"), ("echo HYDRA build details:", "is not mpirun's MPI")],
)
def test_a_wrong_mpirun(tmp_path, monkeypatch, script, words):
    (tmp_path / "mpirun").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (finding,) = here(checks.check_mpi)
    assert words in finding


@pytest.fixture
def site_folder(public, monkeypatch):
    """The folder that the configuration names, on a disk that all of the machine sees."""
    monkeypatch.delenv("GPUSELECT_DIR")
    (public / "site.toml").write_text(f'dir = "{public}/claims"')
    monkeypatch.setattr(privacy, "mount_of", lambda _: Mount("/tmp", "/", "ext4"))
    return public / "claims"


def test_folders_that_cannot_be_shared(site_folder):
    assert here(check_folder) == [] and not list(site_folder.iterdir())
    for mode, start in {0o755: "fault", 0o777: "warning", 0o1770: "warning"}.items():
        site_folder.chmod(mode)
        (finding,) = here(check_folder)
        assert finding.startswith(start) and f"chmod 1777 {site_folder}" in finding
    site_folder.parent.chmod(0o700)
    assert here(check_folder)[0].startswith("fault: other users cannot reach")


def test_folders_on_nfs_or_private(site_folder, monkeypatch):
    monkeypatch.setattr(checks, "mount_of", lambda _: Mount("/tmp", "/", "nfs4"))
    monkeypatch.setattr(privacy, "mount_of", lambda _: Mount("/tmp", "/systemd-private-1", "xfs"))
    on_nfs, private = here(check_folder)
    assert on_nfs.startswith(f"fault: {site_folder} is on nfs4") and "PrivateTmp=no" in private


def test_a_folder_locked_by_a_stopped_process(site_folder):
    job = python_job(f"""
        import fcntl, os
        fcntl.flock(os.open("{site_folder}", os.O_RDONLY), fcntl.LOCK_EX)
        print("locked")
        input()
    """)
    job.line()
    job.stop()
    (finding,) = here(check_folder)
    assert finding.startswith("fault") and f"kill -CONT {job.pid}" in finding


@needs_root
def test_a_folder_that_this_user_cannot_write(public):
    (public / "claims").chmod(0o755)
    result = run(*as_user(61001, "doctor", "--json"), PATH="/nowhere")
    assert "Permission denied" in problems(result, "folder")[-1]
