import pytest

from tests.support import run, status


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
@pytest.mark.parametrize("command", ["status", "history --csv", "--help"])
def test_a_stdout_that_cannot_be_written_is_one_line(one_gpu, command, redirection):
    result = run("sh", "-c", f"gpuselect {command} {redirection}")
    (line,) = (line for line in result.stderr.splitlines() if "described machine" not in line)
    assert result.returncode == 69 and "cannot write to stdout" in line


# The pipe's reader has gone before the command starts.
@pytest.mark.parametrize("redirection", [">&-", ">/dev/full", ">&5"])
@pytest.mark.parametrize("command", ["env --pid $PPID", "reserve --for 1h"])
def test_exports_that_cannot_be_written_leave_nothing_claimed(one_gpu, command, redirection):
    result = run("bash", "-c", f"exec 5> >(:); wait $!; gpuselect {command} {redirection}")
    assert result.returncode == 69 and "Traceback" not in result.stderr
    assert status()["claims"] == []


def test_submit_says_that_its_jobs_are_queued_although_their_ids_were_lost(one_gpu):
    result = run("sh", "-c", "gpuselect submit -- true >/dev/full")
    assert result.returncode == 69 and "queued all the same" in result.stderr
    assert "1 done" in run("gpuselect", "wait").stderr
