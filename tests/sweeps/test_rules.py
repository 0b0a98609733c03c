"""The rules of submitted jobs, tried without starting any."""

import os
import time
from pathlib import Path

import pytest

from gpuselect import GpuSelectError
from gpuselect._base.config import jobs_path
from gpuselect._base.records import Ending, Process
from gpuselect._devices.backend import find_backend
from gpuselect._pinning.allocators import allocator_limit
from gpuselect._sweeps import steps, wake
from gpuselect._sweeps.context import context_name, read_inheritance
from gpuselect._sweeps.failures import last_error
from gpuselect._sweeps.folder import RECENT_DAYS, JobsFolder, archive_old, clean
from gpuselect._sweeps.job import Attempt, Evidence, Job, Order, decide
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.lessons import Peaks, Settling, ran_out_of_memory, with_margin
from gpuselect._sweeps.selection import time_left
from tests.support import GIB, MIB

PROCESS = Process(1, 1, "")
START = {"process": PROCESS, "parent": PROCESS, "gpus": [], "gpu_names": "", "log_offset": 0}
START |= {"budget": None, "capacity": None, "claims_folder": ""}


def attempt(**fields):
    return Attempt(PROCESS, PROCESS, 0.0, "", [], "", None, None, 0, **fields)


@pytest.fixture
def folder(tmp_path):
    folder = JobsFolder(str(tmp_path / "store"))
    folder.create()
    return folder


def add(folder, count=1):
    return folder.add(order_from({}), ["true"] * count)


def order_from(environment):
    place = ("/", environment, "sh", read_inheritance(), "context")
    return Order(time.time(), None, {}, None, False, 0, None, *place, {}, {}, False)


def test_whichever_of_a_start_and_a_cancel_is_written_first_wins(folder):
    dispatchers = add(folder, 2)
    users = folder.open(dispatchers.id)
    first, second = dispatchers.jobs
    dispatchers.record("start", job=first, **START)
    users.record("cancel", jobs=[first, second])
    dispatchers.record("start", job=second, **START)
    for view in (users, dispatchers):
        seen = [(job.state, job.attempts, job.is_being_cancelled) for job in view.jobs.values()]
        assert seen == [("running", 1, True), ("cancelled", 0, False)]


def test_a_line_that_was_cut_short_costs_no_other(folder):
    submission = add(folder)
    with open(submission.journal, "a") as journal:
        journal.write('\n{"event": "cancel", "jo')
    submission.record("start", job=submission.id, **START)
    assert folder.open(submission.id).jobs[submission.id].state == "running"


def test_a_damaged_submission_is_named_and_hides_no_other(folder, capsys):
    damaged, whole = add(folder), add(folder)
    os.truncate(damaged.journal, 20)
    assert [each.id for each in folder.submissions()] == [whole.id]
    assert damaged.path in capsys.readouterr().err


def test_only_a_finished_submission_loses_its_environment_and_only_when_old(folder):
    made = [folder.add(order_from({"TOKEN": "secret"}), ["true"]) for _ in range(3)]
    old, old_but_unfinished, recent = made
    for submission, days in zip(made, (1, 1, -1), strict=True):
        if submission is not old_but_unfinished:
            submission.record("cancel", jobs=list(submission.jobs))
            folder.mark_finished("context", submission.id)
        os.utime(submission.journal, (time.time() - (RECENT_DAYS + days) * 86400,) * 2)
    archive_old(folder)
    assert ["secret" in Path(each.journal).read_text() for each in made] == [False, True, True]
    assert [each.id for each in folder.submissions()] == [old_but_unfinished.id, recent.id]
    assert folder.open(old.id).jobs == old.jobs


def ended(submission, job_id, gpu, state, seconds=1):
    """Record an attempt on this GPU. A running one has no state."""
    start = START | {"gpus": [gpu], "gpu_names": gpu, "host": gpu.rpartition(":")[0] or None}
    submission.apply("start", 100.0, job=job_id, **start)
    if state:
        outcome = (state, int(state != "done"), None, None)
        submission.apply("end", 100.0 + seconds, job=job_id, shell=1, outcome=outcome, peak=None)


@pytest.mark.parametrize(
    ("attempts", "set_aside"),
    [
        ([("b", None), *[("a", "failed")] * 3], ["a"]),
        ([("b", "done"), *[("a", "failed")] * 3], ["a"]),
        ([("b", None), *[("a", "failed")] * 2], []),
        ([("b", None), *[("a", "failed", 600)] * 3], []),
        ([("b", None), ("a", "done"), *[("a", "failed")] * 9], []),
        ([("b", None), ("a", "done"), *[("a", "failed")] * 10], ["a"]),
        ([("a", "failed"), ("b", "failed")] * 3 + [("b", None)], []),
    ],
)
def test_a_gpu_is_set_aside_only_if_the_jobs_run_well_elsewhere(folder, attempts, set_aside):
    submission = add(folder, len(attempts))
    for job_id, each in zip(list(submission.jobs), attempts, strict=True):
        ended(submission, job_id, *each)
    assert list(submission.gpu_results.set_aside(submission.running.values())) == set_aside


@pytest.mark.parametrize(
    ("attempts", "set_aside"),
    [
        ([("b:0", None), ("a:0", "failed"), ("a:1", "failed"), ("a:2", "failed")], ["a"]),
        ([("b:0", None), ("a:1", None), *[("a:0", "failed")] * 3], []),
        ([("a:0", "failed"), ("b:0", "failed")] * 3, []),
    ],
)
def test_a_host_is_not_set_aside_for_one_bad_gpu_or_a_bad_list(folder, attempts, set_aside):
    submission = add(folder, len(attempts))
    for job_id, each in zip(list(submission.jobs), attempts, strict=True):
        ended(submission, job_id, *each)
    assert list(submission.host_results.set_aside(submission.running.values())) == set_aside


def step_after(folder, earlier):
    order = order_from({})._replace(after=dict.fromkeys(each.name for each in earlier))
    return folder.add(order, ["true"])


def record_end(submission, state):
    submission.record("start", job=submission.id, **START)
    outcome = (state, int(state != "done"), None, None)
    submission.record("end", job=submission.id, shell=1, outcome=outcome, peak=None)


@pytest.mark.parametrize("has_one_dispatcher", [True, False])
def test_the_work_for_a_step_grows_only_with_the_number_that_it_waits_for(
    folder, monkeypatch, has_one_dispatcher
):
    earlier = [add(folder) for _ in range(100)]
    step = step_after(folder, earlier)
    own = {each.name: each for each in [step, *(earlier if has_one_dispatcher else ())]}
    looks, refresh = [], Submission.refresh
    monkeypatch.setattr(Submission, "refresh", lambda each: looks.append(each) or refresh(each))
    monkeypatch.setattr(steps, "_MOST_POLLED", 2)
    waiting = steps.Steps(folder, lambda name: looks.append(name) or own.get(name))
    for each in earlier:
        assert waiting.advance(own.values()) == []
        record_end(each, "done")
    assert any(waiting.advance(own.values()) for _ in earlier)
    assert step.ready and len(looks) < 20 * len(earlier)


def test_any_one_failure_cancels_a_step_while_the_others_still_run(folder, monkeypatch):
    monkeypatch.setattr(steps, "_MOST_POLLED", 2)
    earlier = [add(folder) for _ in range(10)]
    step = step_after(folder, earlier)
    waiting = steps.Steps(folder, {step.name: step}.get)
    assert waiting.advance([step]) == []
    record_end(earlier[7], "failed")
    assert any(waiting.advance([step]) for _ in range(5))
    assert [job.reason for job in step.jobs.values()] == [
        f"it had to wait for job {earlier[7].id}, which failed"
    ]


def test_clean_opens_each_step_once_and_sees_one_that_is_submitted_meanwhile(folder, monkeypatch):
    ended = [add(folder) for _ in range(20)]
    for each in ended:
        record_end(each, "done")
    waiting = [step_after(folder, ended[:1]) for _ in range(20)]
    opened, open_submission = [], folder.open
    monkeypatch.setattr(folder, "open", lambda name: opened.append(name) or open_submission(name))

    def chosen():
        yield from ended[:-1]
        waiting.append(step_after(folder, ended[-1:]))
        yield ended[-1]

    assert clean(folder, chosen()).left.keys() == {ended[0].id, ended[-1].id}
    assert sorted(opened) == sorted(each.name for each in waiting)


def test_each_host_has_its_own_folder():
    host = os.uname().nodename
    assert jobs_path({"HOME": "/h"}) == f"/h/.local/state/gpuselect/{host}"
    assert jobs_path({"HOME": "/h", "XDG_STATE_HOME": "/s"}) == f"/s/gpuselect/{host}"
    assert jobs_path({"XDG_STATE_HOME": "/s", "GPUSELECT_JOBS_DIR": "/j"}) == f"/j/{host}"


@pytest.mark.parametrize(
    ("has_begun", "evidence", "retries_left", "state", "rerun"),
    [
        (True, Evidence(0), 1, "done", None),
        (True, Evidence(3), 0, "failed", None),
        (True, Evidence(3), 1, "failed", "retry"),
        (True, Evidence(1, needs_more_memory=True), 0, "failed", "more memory"),
        (True, Evidence(None), 1, "lost", None),
        (True, Evidence(143, has_rebooted=True), 1, "lost", None),
        (True, Evidence(0, has_rebooted=True), 1, "done", None),
        (False, Evidence(0), 0, "queued", "never began"),
        (False, Evidence(2, false_starts=4), 1, "failed", None),
        (False, Evidence(None, has_rebooted=True), 1, "lost", None),
    ],
)
def test_what_an_end_means(has_begun, evidence, retries_left, state, rerun):
    outcome = decide(attempt(has_begun=has_begun), evidence, retries_left)
    assert (outcome.state, outcome.rerun) == (state, rerun)


@pytest.mark.parametrize(
    ("cause", "through", "state", "rerun"),
    [
        ("time", None, "queued", "more time"),
        ("time", "3fa91c07", "failed", None),
        ("budget", None, "failed", None),
        ("cancel", "3fa91c07", "cancelled", None),
        ("failed restore", None, "failed", "failed restore"),
    ],
)
def test_a_marked_job_is_never_done(cause, through, state, rerun):
    marked = attempt(has_begun=True, ending=Ending("why", None, cause, through))
    outcome = decide(marked, Evidence(0, may_requeue=True), 0)
    assert (outcome.state, outcome.rerun) == (state, rerun)


def test_budgets_follow_the_largest_peak_and_end_with_a_whole_gpu():
    peaks = Peaks()
    peaks.add(GIB, 80 * GIB, settled=False)
    assert (peaks.has_first_result, peaks.budget()) == (False, None)
    peaks.add(10 * GIB, 80 * GIB, settled=True)
    peaks.add(2 * GIB, 80 * GIB, settled=True)
    assert peaks.budget() == 11 * GIB + 256 * MIB
    assert peaks.budget([12 * GIB]) == 24 * GIB
    assert peaks.budget([12 * GIB, 40 * GIB]) is None
    assert peaks.budget([GIB, 2 * GIB, 4 * GIB]) is None


@pytest.mark.parametrize("peak", [512 * MIB, 2 * GIB, 20 * GIB])
def test_a_like_job_fits_its_allocators_limit_even_with_a_small_context(peak):
    assert allocator_limit(with_margin(peak)) >= peak - 128 * MIB


def test_jobs_that_cannot_be_measured_get_whole_gpus():
    peaks = Peaks()
    peaks.add(None, 80 * GIB, settled=True)
    assert (peaks.has_first_result, peaks.budget()) == (True, None)


def test_use_has_settled_once_it_has_stopped_growing():
    settling = Settling(0)
    seen = [(5, 0), (6, 500 * MIB), (16, 500 * MIB), (17, 4 * GIB), (19, 8 * GIB), (21, 8 * GIB)]
    assert not any(settling.has_settled(peak, now) for now, peak in seen)
    assert settling.has_settled(8 * GIB + MIB, 22.5)


def test_a_job_that_keeps_its_gpu_busy_settles_within_a_second():
    settling = Settling(0)
    seen = [(5, 900 * MIB, 40), (5.9, 900 * MIB, 40), (6.1, 900 * MIB, 3), (6.1, 900 * MIB, 40)]
    settled = [settling.has_settled(peak, now, utilization) for now, peak, utilization in seen]
    assert settled == [False, False, False, True]


@pytest.mark.parametrize(
    ("last_output", "expected"),
    [
        (b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", True),
        (b"XlaRuntimeError: RESOURCE_EXHAUSTED: while trying to allocate", True),
        (b"cupy.cuda.memory.OutOfMemoryError", True),
        (b"CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        (b"cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY", True),
        (b"BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer", True),
        (b"ValueError: No available memory for the cache blocks.", True),
        (b"ValueError: 7.5 GiB is larger than the available KV cache memory (2 GiB)", True),
        (b"cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        (b"cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", False),
        (b"numpy._core._exceptions._ArrayMemoryError: Unable to allocate 8 TiB", False),
        (b"FileNotFoundError: no room.txt, no zoom", False),
        (b"skipping a batch after an OOM\nepoch 2\nKeyError: 'label'", False),
        (b"RuntimeError: CUDA out of memory.\nretrying\nValueError: loss is NaN", False),
        (b"RuntimeError: DefaultCPUAllocator: can't allocate memory: out of memory", False),
        (b"ray.exceptions.OutOfMemoryError: the node is running low on memory (OOM)", False),
        (b"XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 80 bytes.", False),
        (b"OSError: [Errno 12] Out of memory", False),
        (b"what(): CUDA error: out of memory\nframe #0: c10::Error::Error(int)\nAborted", True),
        (b"Error: CUDA out of memory\n[ERROR] [launch.py] ['a'] exits with return code = 1", True),
        (b"Error: CUDA out of memory\nException ignored in: a\n  File b\nKeyError: 1\n", True),
        (b"ResourceExhaustedError: Graph:\nat node a\nOOM when allocating on /device:CPU:0", False),
        (b"ResourceExhaustedError: Graph:\nat node a\nOOM when allocating on /device:GPU:0", True),
        (b"RuntimeError: CUDA error: out of memory\nwandb: Find logs at: wandb/run-1", True),
        (b"RuntimeError: CUDA out of memory.\nsubprocess.CalledProcessError: Command 'a'", True),
        (b"ValueError: No available memory\nRuntimeError: It failed. See root cause above.", True),
    ],
)
def test_telling_a_lack_of_memory_from_other_failures(last_output, expected):
    assert ran_out_of_memory(last_error(last_output), GIB, 2 * GIB) == expected


def test_the_time_left():
    done = Job("a", "", 0, "done", attempt=attempt(ended=100))
    running, queued = Job("b", "", 0, "running", attempt=attempt()), Job("c", "", 0)
    assert time_left([[running, queued]], 40) is None
    assert time_left([[done, running, running, *[queued] * 4]], 40) == 60 + 200
    # The last job is late, so it is not like the others.
    assert time_left([[done, running]], 99.5) is time_left([[done, running]], 500) is None
    assert time_left([[done, running, queued]], 150) == 100
    assert time_left([[done, running, queued]], 500) is None
    # One submission says nothing of another.
    assert time_left([[done], [running]], 40) is None


SESSION = "0::/user.slice/user-1000.slice/session-3.scope\n"
USER_SCOPE = "0::/user.slice/user-1000.slice/user@1000.service/app.slice/run-r1.scope\n"


@pytest.mark.parametrize(
    ("cgroups", "kills", "lingers", "broken", "said", "needs_scope"),
    [
        (SESSION, "false", False, None, "", False),
        (SESSION, "true", False, None, "lingering is now on", True),
        (SESSION, "true", True, "loginctl", "", True),
        (SESSION, "true", False, "loginctl", "enable-linger` has failed", True),
        (SESSION, "true", True, "systemd-run", "true` has failed", False),
        (USER_SCOPE, "false", False, None, "lingering is now on", False),
        (USER_SCOPE, "false", False, "loginctl", "enable-linger` has failed", False),
        (USER_SCOPE, "true", True, None, "", False),
        ("0::/system.slice/slurmstepd.scope/job_7/step_0\n", "false", True, None, "Slurm", False),
    ],
)
def test_jobs_outlast_a_logout_or_are_refused(
    tmp_path, monkeypatch, capsys, cgroups, kills, lingers, broken, said, needs_scope
):
    for name in ("busctl", "loginctl", "systemd-run"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho b {kills}; exit {int(name == broken)}")
        (tmp_path / name).chmod(0o755)
    if lingers:
        (tmp_path / "54321").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(wake, "_LINGER_FOLDER", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(wake.proc, "read", lambda *_: cgroups)
        patch.setattr(os, "geteuid", lambda: 54321)
        if "failed" in said:
            with pytest.raises(GpuSelectError, match=said):
                wake.outlast_logout()
        else:
            wake.outlast_logout()
            told = capsys.readouterr().err
            assert (said in told, bool(told)) == (True, bool(said))
        assert bool(wake.dispatcher_prefix()) == needs_scope


@pytest.mark.parametrize(("backend", "dispatchers"), [("cuda", 1), ("opencl", 2)])
def test_masks_need_separate_dispatchers_only_where_they_hide_gpus_from_it(backend, dispatchers):
    masks = [{"CUDA_VISIBLE_DEVICES": each, "GPUSELECT_EARLIER_MASKS": each} for each in "01"]
    names = {context_name(order_from(each), find_backend(backend, None)) for each in masks}
    assert len(names) == dispatchers
