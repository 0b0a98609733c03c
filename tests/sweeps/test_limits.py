"""Time limits and budgets, on commands however they were started."""

import os
import signal
import sys
from pathlib import Path

import pytest

from gpuselect._base import proc
from tests.standin import Card
from tests.support import GIB, Job, cli, mask_for, output, status
from tests.sweeps.helpers import jobs, submit

# The command line, with a job's graces cut short.
HASTY = """
import sys
from gpuselect._base import records
records.KILL_DELAY = 0.3
from gpuselect._supervisor import limits
limits.OVER_BUDGET_GRACE = 0.5
from gpuselect._cli.main import main
sys.exit(main())
"""


def hasty(*arguments):
    return Job(sys.executable, "-c", HASTY, *arguments)


def site(text):
    Path(path := os.environ["GPUSELECT_CONFIG"]).write_text(f"[limits]\n{text}\n")
    return path


def test_at_its_time_the_whole_job_gets_sigterm_and_then_sigkill(one_gpu):
    script = """
        trap 'echo terminated' TERM
        (trap '' TERM; env -i setsid sh -c 'echo $$; exec sleep 600' &)
        while :; do sleep 0.05; done
    """
    job = hasty("run", "--time=1s", "--", "sh", "-c", script)
    daemon = int(job.line())
    assert "SIGTERM" in job.says("time limit of 1s")
    result = job.finish()
    assert (result.stdout, result.returncode) == ("terminated\n", -signal.SIGKILL)
    assert (mask_for(), proc.find(daemon)) == ("0", None)


def test_a_job_whose_stderr_is_full_is_still_ended(one_gpu):
    job = hasty("bind", "--time=0.3s", "--", "sh", "-c", "yes >&2")
    assert job.process.wait(60) == -signal.SIGTERM


def test_the_sites_time_limit_ends_a_submitted_job_and_is_named(one_gpu):
    path = site('time = "0.5s"')
    (job_id,) = submit(lines=["trap 'exit 0' TERM; sleep 600 & wait"])
    waited = cli("wait")
    assert (waited.returncode, "its time was up" in waited.stderr) == (1, True)
    assert path in output(cli("logs", job_id))
    assert jobs()[0]["state"] == "failed"


def test_a_shell_past_its_time_is_not_signalled(one_gpu):
    script = 'eval "$(gpuselect env --time 0.1s 2>&1 | grep -v described)"; sleep 1; echo; read _'
    Job("bash", "-c", script).line()
    assert [claim["overdue"] for claim in status()["claims"]] == [True]


@pytest.mark.parametrize("rule", ["warn", "end"])
def test_a_job_over_its_budget(driver, rule):
    path, gpus = site(f'over_budget = "{rule}"'), driver([Card(), Card()])
    job = hasty("run", "--only=1", "--memory=4G", "--", "sh", "-c", "echo; read _; exit 0")
    job.line()
    gpus.cards[1].processes = [(job.pid, 12 * GIB)]
    gpus.save()
    assert "12.0 GiB on GPU 1" in job.says("over its budget of 4.0 GiB")
    if rule == "end":
        assert f'over_budget = "end" in {path}' in job.says("being ended")
        assert job.process.wait(60) == -signal.SIGTERM
    else:
        assert job.finish().returncode == 0
