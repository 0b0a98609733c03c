"""--memory auto on a real GPU. Each framework's test skips where it is missing."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.samples import run_sample, samples
from tests.support import GIB, cli, output, run
from tests.sweeps.helpers import jobs, submit

pytestmark = pytest.mark.gpu

# Each takes as many GiB as its argument says, and keeps them for a moment.
PROGRAMS = {
    "torch": "import torch; x = torch.ones(SIZE, dtype=torch.uint8, device='cuda'); x[0].item()",
    "jax": "import jax.numpy as n; x = n.ones((SIZE // 2**22, 2**20), n.float32); x[0, 0].item()",
}


@pytest.mark.parametrize("framework", PROGRAMS)
def test_budgets_follow_the_first_job_and_grow_for_a_larger_one(single_gpu, tmp_path, framework):
    if not find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    program = Path(tmp_path, "job.py")
    code = PROGRAMS[framework].replace("SIZE", "int(sys.argv[1]) * 2**30")
    program.write_text(f"import sys, time\n{code}\ntime.sleep(0.5)\n")
    lines = [shlex.join([sys.executable, str(program), size]) for size in "2226"]
    submit("--memory=auto", lines=lines)
    output(cli("wait"))
    first, *like, larger = jobs()
    print(*((job["attempts"], job["memory"], job["memory_peak"]) for job in jobs()))
    assert 2 * GIB < first["memory_peak"] < 6 * GIB
    for job in like:
        assert (job["attempts"], job["memory_peak"] <= job["memory"] < 8 * GIB) == (1, True)
    assert (larger["attempts"] > 1, larger["memory_peak"] > 6 * GIB) == (True, True)


def test_the_readmes_uses_and_its_sweep_run_as_written_and_together(single_gpu, tmp_path):
    readme = [each.values for each in samples() if each.id.startswith("README")]
    script, commands, launch, sweep = readme
    # The README's `-g 2` needs a second GPU.
    for language, code in (script, launch, ("sh", commands[1].replace(" -g 2", ""))):
        print(output(run_sample(language, code, tmp_path)))
    work = "    import torch, time; torch.ones(2**20, device=gpu.torch_device); time.sleep(1)"
    (tmp_path / "train.py").write_text(f"{script[1]}{work}")
    output(run("bash", "-ec", sweep[1], cwd=tmp_path))
    assert [(job["attempts"], job["memory"]) for job in jobs()] == [(1, None), *[(1, 10 * GIB)] * 2]
    assert single_gpu.name in output(cli("logs", jobs()[2]["id"]))


def test_a_launchers_trainer_finishes_before_the_next_job_starts(single_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = PROGRAMS["torch"].replace("SIZE", "2**31")
    Path("trainer.py").write_text(f"import time\n{code}\ntime.sleep(2)\nopen('trained', 'w')")
    launcher = "import subprocess, sys; subprocess.Popen([sys.executable, 'trainer.py'])"
    submit("--wait", lines=[shlex.join([sys.executable, "-c", launcher]), "test -e trained"])
    assert jobs()[0]["memory_peak"] > 2 * GIB
