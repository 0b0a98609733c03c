"""`gpuselect.submit`, `submit_all` and their handles."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import gpuselect
from tests.support import GIB, cli, output
from tests.sweeps.helpers import gate, jobs, lines_of, states, stored, submit, until

pytestmark = pytest.mark.usefixtures("one_gpu")


def test_an_experiment():
    prepare = gpuselect.submit(gate("go"), gpus=0)
    values = ["a b; $HOME 'c'", 0.1, Path("x y")]
    echo = [sys.executable, "-c", "import sys; print(sys.argv[1])"]
    trials = gpuselect.submit_all(([*echo, each] for each in values), after=prepare, memory="auto")
    last = gpuselect.submit("exit 3", after=[trials[0].id, *trials[1:]], after_any=prepare.id)
    with pytest.raises(TimeoutError):
        last.wait(timeout=0.05)
    assert (last.state, last.exit_status) == ("queued", None)
    Path("go").touch()
    assert (last.wait(), last.state, last.exit_status) == (3, "failed", 3)
    assert [lines_of(each.log) for each in trials] == [[str(each)] for each in values]
    assert [job["id"] for job in jobs()] == [each.id for each in (prepare, *trials, last)]
    # Its failure has been reported.
    output(cli("wait"))


def test_cancel():
    running, queued = gpuselect.submit_all([gate("go")] * 2)
    until(lambda: running.state == "running")
    for each in (queued, running, running):
        each.cancel()
    assert (states(), queued.wait()) == (["cancelled"] * 2, None)


def test_keywords_take_python_values():
    job = gpuselect.submit(
        "true",
        memory=2 * GIB,
        min_free="10%",
        only=gpuselect.list_gpus(),
        time=timedelta(hours=1),
        priority=3,
        label=7,
        retries=2,
        jobs=1,
        wait=True,
    )
    assert [(each["state"], each["memory"], each["label"]) for each in jobs()] == [
        ("done", 2 * GIB, "7")
    ]
    assert stored()[job.id].words["time"] == 3600


def test_threads_may_submit_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: gpuselect.submit(f"exit {n}").wait(), range(8))) == [
            *range(8)
        ]


@pytest.mark.parametrize(
    ("commands", "keywords", "says"),
    [
        ("true", {}, "list of commands"),
        ([], {}, "no command"),
        (["true", " "], {}, "command 2 is empty"),
        ([[]], {}, "empty"),
        ([["echo", None]], {}, "None cannot be"),
        (["echo \0"], {}, "NUL"),
        (["x" * 200_000], {}, "100 KiB"),
        ([["echo a | wc"]], {}, "needs a shell"),
        (["true"], {"after": 3}, "cannot wait for 3"),
        (["true"], {"after": "ffff"}, "no submitted job"),
        (["true"], {"memroy": "1G"}, "did you mean 'memory'"),
        (["true"], {"gpus": 0, "memory": "1G"}, "no meaning"),
        (["true"], {"gpus": False}, "number of GPUs"),
        (["true"], {"gpus": 2}, "2 GPUs are needed"),
        (["true"], {"retries": -1}, "retries cannot be"),
        (["true"], {"policy": len}, "function cannot be submitted"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_bad_input_queues_nothing(commands, keywords, says):
    with pytest.raises(gpuselect.GpuSelectError, match=says):
        gpuselect.submit_all(commands, **keywords)
    assert states() == []


def test_another_process_finds_the_jobs_again():
    first, second = submit("--label=lr", lines=["true", "echo 'Error: it broke'; test -e mended"])
    (other,) = submit("--", "echo", "a b")
    sweep = jobs()[0]["sweep"]
    for found in (gpuselect.jobs(sweep), gpuselect.jobs(label="lr"), gpuselect.jobs(first, second)):
        assert [each.id for each in found] == [first, second]
    assert [each.command for each in gpuselect.jobs(other[:6])] == ["echo 'a b'"]
    assert (len(gpuselect.jobs()), gpuselect.jobs(other, label="lr")) == (3, [])
    for wrong in ("nothing", [first]):
        with pytest.raises(gpuselect.UsageError):
            gpuselect.jobs(wrong)

    (job,) = gpuselect.jobs(second)
    assert (job.wait(), job.error) == (1, "Error: it broke")
    Path("mended").touch()
    job.retry()
    assert (job.wait(), job.error, stored()[second].attempts) == (0, None, 2)


def test_retry_brings_back_a_step_and_refuses_what_the_command_refuses():
    job = gpuselect.submit(f"{gate('go')}; test -e mended")
    step = gpuselect.submit("true", after=job)
    with pytest.raises(gpuselect.UsageError, match="is still"):
        job.retry()
    Path("go").touch()
    assert (step.wait(), step.state) == (None, "cancelled")
    with pytest.raises(gpuselect.UsageError, match="not queued again"):
        step.retry()
    Path("mended").touch()
    job.retry()
    assert step.wait() == 0
