"""`pause_idle`, in a real kernel."""

import os

import pytest

from gpuselect import UsageError, claim_best_gpu
from tests.pausing.helpers import controlling, steps
from tests.pausing.kernel import Kernel
from tests.samples import samples
from tests.support import PATIENCE, holder, mask_for, status, until

WORK = "print(driver.cuCtxSynchronize()[0].name, kept)"


@pytest.fixture
def kernel(gpu, public, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(public / "ipython"))
    with Kernel(public) as kernel:
        claim = """
            import gpuselect
            from tests.pausing.program import driver, take
            claim = gpuselect.claim_best_gpu(pause_idle=0.05)
            claim.acquire()
            take(1.25)
            kept = 42
        """
        assert kernel.run(claim) == ""
        yield kernel


def test_an_idle_notebook_gives_way_and_its_next_cell_waits(gpu, kernel):
    until(lambda: status()["claims"][0]["preemptible"])
    assert kernel.run(WORK) == "CUDA_SUCCESS 42"
    assert steps(gpu) == []

    visitor = holder()
    assert not kernel.client.inspect("kept", reply=True)["content"]["found"]
    for cell in ("kept = 0", "import asyncio; kept = 0; await asyncio.sleep(0)"):
        kernel.send(cell)
        assert "was paused" in kernel.says("waiting for 1 GPU")
        kernel.manager.interrupt_kernel()
        assert "the notebook is still paused" in kernel.result()
    assert status()["waiting"] == []

    kernel.send(WORK)
    kernel.says("waiting for 1 GPU")
    assert steps(gpu) == ["Checkpoint"]
    visitor.finish()
    assert kernel.result() == "CUDA_SUCCESS 42"
    assert kernel.run("claim.release()") == ""
    assert mask_for("--memory=256M") == "0"
    (sample,) = samples(needing="IPython")
    assert kernel.run(sample.values[1]) == ""
    assert mask_for("--memory=256M") == 75


def test_completion_and_expressions_run_no_code_while_it_is_paused(gpu, kernel):
    model = """
        class Model:
            @property
            def weights(self):
                calls.append(driver.cuCtxSynchronize())
                return "text"
        model, calls = Model(), []
        get_ipython().Completer.evaluation = "unsafe"
    """
    assert kernel.run(model) == ""

    def ask():
        matches = kernel.client.complete("model.weights.up", reply=True, timeout=PATIENCE)
        expression = {"user_expressions": {"a": "model.weights"}, "timeout": PATIENCE}
        answer = kernel.client.execute("", silent=True, reply=True, **expression)["content"]
        return bool(matches["content"]["matches"]), answer["user_expressions"]["a"]["status"]

    assert ask() == (True, "ok")
    assert kernel.run("calls.clear()") == ""
    visitor = holder()
    assert ask() == (False, "error")
    visitor.finish()
    assert kernel.run("print(calls)") == "[]"


def test_an_idle_notebook_is_not_taken_for_paused_while_it_is_checked(public, kernel):
    note_failed_tries = """
        from gpuselect._store.pausing import ControlLock
        from pathlib import Path
        def try_to_take(self, real=ControlLock.try_to_take):
            return real(self) or Path(FLAG).touch()
        ControlLock.try_to_take = try_to_take
    """
    has_tried = public / "has tried"
    assert kernel.run(note_failed_tries.replace("FLAG", repr(str(has_tried)))) == ""
    until(lambda: status()["claims"][0]["preemptible"])
    with controlling(os.environ["GPUSELECT_DIR"]):
        has_tried.unlink(missing_ok=True)
        kernel.client.inspect("kept")
        until(has_tried.exists)
    replies = iter(lambda: kernel.client.get_shell_msg(timeout=PATIENCE), None)
    assert next(each for each in replies if each["msg_type"] == "inspect_reply")["content"]["found"]


def test_a_notebook_is_not_idle_while_its_code_runs_in_the_background(gpu, kernel):
    thread = """
        import asyncio, threading
        done = threading.Event()
        threading.Thread(target=lambda: done.wait()).start()
    """
    task = """
        done.set()
        async def work():
            await asyncio.sleep(600)
        task = asyncio.create_task(work())
    """
    for cell in (thread, task):
        assert kernel.run(cell) == ""
        assert not status()["claims"][0]["preemptible"]
    kernel.run("task.cancel()")
    assert holder().mask == "0"
    assert steps(gpu) == ["Checkpoint"]


def test_pause_idle_needs_ipython(one_gpu):
    with pytest.raises(UsageError, match="IPython"):
        claim_best_gpu(pause_idle="30m").acquire()
    assert status()["claims"] == []
