"""The pytest plugin, on real suites in real pytest processes."""

import json
import os
import re
import shutil
import signal
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.standin import Card, mps
from tests.support import GIB, Job, cli, holder, output, run, status, until
from tests.sweeps.helpers import lines_of

PYTEST = ["pytest", "-pxdist", "-ptimeout", "-pgpuselect", "-rA", "--junitxml=report.xml"]
HEAD = "import os, sys, pytest\nfrom kit import *\n"


@pytest.fixture(autouse=True)
def project(claims_dir, driver, tmp_path, monkeypatch):
    driver([Card(), Card(), Card(capability=(9, 0), total=40 * GIB)], live=True)
    for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
        monkeypatch.delenv(name)
    # Other packages' plugins would double the time that each process takes to start.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (folder := tmp_path / "project").mkdir()
    shutil.copy(Path(__file__).with_name("kit.py"), folder)
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    monkeypatch.chdir(folder)


def write(code, name="test_it.py"):
    Path(name).write_text(HEAD + textwrap.dedent(code))


def suite(code, *arguments, before=(), **environment):
    write(code)
    result = run(*before, *PYTEST, *arguments, **environment)
    assert "INTERNALERROR" not in result.stdout + result.stderr, result.stdout + result.stderr
    return result


def outcomes():
    """From the JUnit report, which must have each test once."""
    cases = list(ElementTree.parse("report.xml").iter("testcase"))
    found = {case.get("name"): case[0].tag if len(case) else "passed" for case in cases}
    assert len(found) == len(cases)
    return found


def notes(key):
    return {each["test"]: each[key] for each in map(json.loads, lines_of("notes"))}


def test_it_does_nothing_until_it_is_turned_on():
    code = """
        LOADED = [name for name in sys.modules if name.partition(".")[0] == "gpuselect"]
        @pytest.mark.gpuselect(gpus=9, nonsense=1)
        def test_plain():
            assert LOADED == [] and not {"CUDA_VISIBLE_DEVICES", CHECK} & {*os.environ}
        def test_fixture(claimed_gpu): pass
    """
    check = "PYTORCH_NVML_BASED_CUDA_CHECK"
    Path("test_it.py").write_text(
        f"import os, sys, pytest\nCHECK = {check!r}{textwrap.dedent(code)}"
    )
    assert (
        "add --gpuselect" in run("pytest", PYTEST[-1], PYTEST_DISABLE_PLUGIN_AUTOLOAD=None).stdout
    )
    assert outcomes() == {"test_plain": "passed", "test_fixture": "error"}


def test_workers_are_pinned_before_any_conftest_and_share_their_gpus_equally():
    holder("--only=0")
    conftest = """
        open("masks", "a").write(os.environ["CUDA_VISIBLE_DEVICES"] + "\\n")
        def pytest_configure():
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    """
    write(conftest, "conftest.py")
    code = """
        @pytest.mark.parametrize("n", range(4))
        def test_it(n, claimed_gpu):
            meet("all", 4)
            note(index=claimed_gpu.index)
    """
    output(suite(code, "--gpuselect-request=-g 2", "-n4"))
    assert set(lines_of("masks")) == {"1", "2"}
    seen = zip(*(notes(key).values() for key in ("mask", "index", "budget")), strict=True)
    assert sorted(seen) == [("1", 1, 40)] * 2 + [("2", 2, 20)] * 2
    assert len(status()["claims"]) == 1
    # The run, its own pinning and its workers are in the history, but its tests are not.
    assert len(json.loads(output(cli("history", "--json")))["claims"]) == 6


def test_a_conftest_that_starts_cuda_on_another_gpu_is_refused():
    write("os.environ['CUDA_VISIBLE_DEVICES'] = '1'; compute()", "conftest.py")
    result = suite("def test_it(): note()", "--gpuselect")
    assert (result.returncode, lines_of("notes")) == (4, [])
    assert "CUDA has started without the mask for GPU 0" in result.stderr


@pytest.mark.parametrize(("flags", "count"), [("--memory=30G", 2), ("--memory=25%", 4)])
def test_auto_starts_as_many_workers_as_fit(flags, count):
    arguments = (f"--gpuselect-request={flags}", "-nauto")
    result = suite("def test_it(): pass", *arguments, PYTEST_XDIST_AUTO_NUM_WORKERS=64)
    assert f"{count} workers [1 item]" in output(result)


def test_no_more_workers_start_than_their_outer_claim_has_room_for():
    before = ("gpuselect", "run", "--memory=2500M", "--")
    code = """
        def test_small(): note()
        @needs(memory="3G")
        def test_large(): pass
        @needs(exclusive=True)
        def test_alone(): pass
    """
    text = output(suite(code, "--gpuselect", "-n500", before=before))
    assert "2 workers [3 items]" in text
    assert outcomes() == {"test_small": "passed", "test_large": "skipped", "test_alone": "skipped"}
    assert notes("budget") == {"test_small": 1}
    assert "the outer claim's budget is 2.4 GiB, not 3.0 GiB" in text


def test_large_tests_take_turns_and_idle_contexts_are_allowed_for():
    code = """
        take(0.9)
        @pytest.mark.parametrize("n", range(6))
        @needs(memory="55%")
        def test_large(n):
            with using(42): time.sleep(0.05)
            note()
        @pytest.mark.parametrize("n", range(12))
        def test_small(n):
            with using(24): time.sleep(0.02)
            note()
        @needs(memory="78.5G")
        def test_nearly_all():
            take(77); note()
        @needs(exclusive=True)
        def test_alone(): take(70)
    """
    text = output(suite(code, "--gpuselect", "-n3"))
    assert set(outcomes().values()) == {"passed"}
    pids = notes("pid")
    assert pids.pop("test_nearly_all") not in pids.values()
    assert len(set(pids.values())) >= 3
    assert re.search(r"highest peaks.*\n +77.9 GiB of 78.5 GiB +test_it.py::test_nearly_all", text)
    assert re.search(r"70.9 GiB of a whole GPU test_it.py::test_alone", text)


def test_a_test_that_mocks_sleep_gets_no_calls_from_gpuselect():
    code = """
        import threading, unittest.mock
        from gpuselect._pinning.pinned_claims import innermost
        def test_it():
            samples = threading.Semaphore(0)
            with unittest.mock.patch("time.sleep") as sleep:
                innermost().meter.on_sample = samples.release
                samples.acquire(), samples.acquire()
            sleep.assert_not_called()
    """
    output(suite(code, "--gpuselect"))


def test_the_wait_for_a_turn_is_no_part_of_a_tests_time():
    conftest = """
        import signal, gpuselect._pytest.worker as worker
        def hold(*arguments, hold=worker.hold):
            assert signal.getitimer(signal.ITIMER_REAL)[0] == 0
            return hold(*arguments)
        worker.hold = hold
    """
    write(conftest, "conftest.py")
    code = """
        import signal
        def test_it(): assert signal.getitimer(signal.ITIMER_REAL)[0] > 0
    """
    output(suite(code, "--gpuselect", "--timeout=90"))


def test_a_test_past_its_budget_fails_alone_and_what_it_keeps_costs_no_other_test():
    code = """
        def test_greedy(): take(10); note()
        def test_next():
            with using(3): note()
        @needs(memory="12G")
        def test_marked():
            with using(10): note()
    """
    result = suite(code, "--gpuselect-request=--memory 4G", "-n2", "--dist=loadfile")
    assert outcomes() == {"test_greedy": "failure", "test_next": "passed", "test_marked": "passed"}
    assert "the test used 10.0 GiB on its GPU, which is over its budget" in result.stdout
    assert "The budget was 4.0 GiB" in result.stdout
    assert notes("pid")["test_greedy"] != notes("pid")["test_next"]


def test_a_budget_is_the_frameworks_limit_but_jax_keeps_the_usual_one():
    shutil.copy(Path(__file__).parents[1] / "memory/frameworks/torch.py", ".")
    code = """
        import torch
        sys.modules["jax"] = sys
        @pytest.mark.parametrize("size", [pytest.param(n, marks=needs(memory=f"{n}G")) for n in (2, 30)] + [0])
        def test_it(size):
            fractions = torch.cuda.get_per_process_memory_fraction(0), os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]
            note(limits=[round(float(each) * 79.5 + 0.75) for each in fractions])
            assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    """  # noqa: E501
    output(suite(code, "--gpuselect-request=--memory 8G"))
    limits = notes("limits")
    assert limits == {"test_it[2]": [2, 8], "test_it[0]": [8, 8], "test_it[30]": [30, 30]}


def test_an_exclusive_test_has_no_limit_from_the_tests_before_it():
    shutil.copy(Path(__file__).parents[1] / "memory/frameworks/torch.py", ".")
    code = """
        import torch
        def test_before(): assert torch.cuda.get_per_process_memory_fraction(0) < 0.1
        @needs(exclusive=True)
        def test_alone(): assert torch.cuda.get_per_process_memory_fraction(0) == 1
    """
    output(suite(code, "--gpuselect-request=--memory 4G", "-n2", "--dist=loadfile"))


NEEDING_OTHER_GPUS = """
    @pytest.fixture(scope="class")
    def shared(): yield
    @pytest.mark.usefixtures("shared")
    class TestGroup:
        def test_plain(self): note()
        @needs(gpus=2)
        @pytest.mark.skipif("len(os.environ['CUDA_VISIBLE_DEVICES']) < 3")
        def test_two(self): note()
    def test_after(): note()
    @needs(gpus=2)
    def test_two_fails(): print("its output"); assert 1 == 2
    @needs(gpus=2)
    def test_two_crashes(): os._exit(7)
    @needs(gpus=2)
    def test_two_ruins(): ruin()
    @needs(gpus=2)
    def test_two_again(): compute(); note()
    @needs(min_cc="9.0")
    def test_newer(): note()
    @needs(gpus=4)
    def test_four(): pass
"""


@pytest.mark.parametrize("arguments", [["--gpuselect"], ["--gpuselect-request=-g2", "-n2"]])
def test_a_test_that_needs_other_gpus_runs_in_the_same_report(arguments):
    result = suite(NEEDING_OTHER_GPUS, *arguments)
    failed = dict.fromkeys(["test_two_fails", "test_two_crashes", "test_two_ruins"], "failure")
    passed = dict.fromkeys(notes("mask"), "passed")
    assert (len(passed), outcomes()) == (5, passed | failed | {"test_four": "skipped"})
    masks = notes("mask")
    assert (masks["test_two"], masks["test_two_again"], masks["test_newer"]) == ("0,1", "0,1", "2")
    assert result.returncode == 1
    for text in ("its output", "assert 1 == 2", "ended with status 7", "4 GPUs are needed"):
        assert text in result.stdout
    assert "3 failed, 5 passed, 1 skipped" in result.stdout
    if "-n2" in arguments:
        # Only the test for a newer GPU has made it queue again.
        claims = json.loads(output(cli("history", "--json")))["claims"]
        assert sorted(len(each["gpus"]) for each in claims if not each["outer"]) == [1, 2]
    assert status()["claims"] == []


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_fixture_that_claims_for_the_whole_session_blocks_no_test(workers):
    code = """
        from gpuselect import pin_worker
        @pytest.fixture(scope="session", autouse=True)
        def gpu(): return pin_worker(memory="25%")
        @pytest.mark.parametrize("n", range(4))
        def test_plain(n): pass
        @needs(exclusive=True)
        def test_alone(): pass
    """
    assert "5 passed" in output(suite(code, "--gpuselect", workers))


def test_two_runs_that_each_need_both_gpus_do_not_wait_for_each_other():
    write("def test_one(): meet('both', 2)\n@needs(gpus=2)\ndef test_two(): pass")
    runs = [Job(*PYTEST, "--gpuselect-request=--only 0,1") for _ in range(2)]
    assert ["2 passed" in output(each.finish()) for each in runs] == [True, True]


@pytest.mark.parametrize("flags", ["--only=0", "--exclude=1,2"])
def test_a_marker_keeps_off_the_gpus_that_the_run_must_not_use(flags):
    suite("@needs(only='1,2', exclude=2)\ndef test_it(): pass", f"--gpuselect-request={flags}")
    assert outcomes() == {"test_it": "skipped"}


def test_a_test_whose_wait_times_out_fails_and_is_not_skipped():
    holder("--only=2")
    result = suite("@needs(min_cc=9)\ndef test_it(): pass", "--gpuselect-request=--timeout 0")
    assert (result.returncode, outcomes()) == (1, {"test_it": "failure"})


RUINING = """
    @pytest.fixture(scope="session", autouse=True)
    def server():
        open("ups", "a").write("\\n")
        yield
        open("downs", "a").write("\\n")
    @pytest.mark.parametrize("n", range(12))
    def test_it(n):
        if n in RUINED: ruin()
        else: compute()
"""


@pytest.mark.parametrize("dist", ["load", "loadfile", "worksteal"])
def test_a_ruined_context_fails_one_test_and_a_fresh_worker_takes_the_rest(dist):
    arguments = ("--gpuselect", "-n2", f"--dist={dist}", "--max-worker-restart=0")
    result = suite(RUINING.replace("RUINED", "(1, 10)"), *arguments)
    assert "2 failed, 10 passed" in result.stdout
    failed = {name for name, each in outcomes().items() if each != "passed"}
    assert failed == {"test_it[1]", "test_it[10]"}
    assert lines_of("ups") == lines_of("downs")


@pytest.mark.exhaustive
def test_a_worker_that_will_not_exit_is_ended():
    code = """
        import threading
        @needs(memory="90%")
        def test_stuck():
            threading.Thread(target=threading.Event().wait, daemon=False).start()
            ruin()
        @needs(memory="90%")
        def test_next(): pass
    """
    result = suite(code, "--gpuselect", "-n2", "--dist=loadfile")
    assert ("1 failed, 1 passed" in result.stdout, status()["claims"]) == (True, [])


def test_without_xdist_a_ruined_context_stops_the_run():
    result = suite(RUINING.replace("RUINED", "[1]"), "--gpuselect")
    assert outcomes() == {"test_it[0]": "passed", "test_it[1]": "failure"}
    assert "test_it[1] has ruined its CUDA context (CUDA_ERROR_ASSERT), so" in result.stdout


@pytest.mark.parametrize("arguments", [["--collect-only"], ["-n1"]])
def test_a_wrong_marker_is_an_error_at_collection(arguments):
    wrong = {
        "'4G'": "it takes keywords only",
        "memroy='4G'": "a request has no option 'memroy'; did you mean 'memory'?",
        "memory=4": "memory: ",
        "gpus=0": "the number of GPUs cannot be 0",
        "preemptible=True": "a test can have no pause",
    }
    code = "".join(f"@needs({each})\ndef test_{n}(): note()\n" for n, each in enumerate(wrong))
    result = suite(code, "--gpuselect", *arguments)
    assert (result.returncode in (1, 2), lines_of("notes")) == (True, [])
    for n, text in enumerate(wrong.values()):
        assert f"@pytest.mark.gpuselect on test_{n}: {text}" in result.stdout


@pytest.mark.parametrize(
    ("flags", "text"),
    [("--memroy 4G", "did you mean --memory?"), ("-g 4", "4 GPUs are needed"), ("'", "quotation")],
)
def test_a_wrong_request_is_a_usage_error(flags, text):
    result = suite("def test_it(): pass", "-o", f"gpuselect_request={flags}")
    assert (result.returncode, text in result.stderr) == (4, True)


def test_a_deferred_test_adds_to_the_log_file():
    code = """
        import logging
        def test_plain(): logging.error("first")
        @needs(gpus=2)
        def test_two(): logging.error("second")
    """
    output(suite(code, "--gpuselect", "--log-file=log"))
    assert [line.split()[-1] for line in lines_of("log")] == ["first", "second"]


def test_a_deferred_test_ends_with_its_run():
    write("@needs(gpus=2)\ndef test_it(): note(); meet('never', 9)")
    job = Job(*PYTEST, "--gpuselect")
    until(lambda: lines_of("notes"))
    job.signal(signal.SIGTERM)
    holder("-g3")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_run_waits_visibly_and_gives_all_back_however_it_ends(number):
    blocker = holder("-g3")
    write("def test_it(): note(); meet('never', 9)")
    assert "1 test collected" in output(run(*PYTEST, "--gpuselect", "--collect-only"))
    job = Job(*PYTEST, "--gpuselect", "-n2")
    job.says("waiting for")
    blocker.finish()
    until(lambda: lines_of("notes"))
    os.killpg(job.pid, number)
    holder("-g3")


def test_workers_share_an_mps_server_for_each_gpu(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    mps.install(tmp_path / "bin")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    code = """
        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            meet("all", 4)
            compute()
            note(server=os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    """
    output(suite(code, "--gpuselect-request=-g 2 --memory 4G --mps", "-n4"))
    pairs = set(zip(notes("mask").values(), notes("server").values(), strict=True))
    assert len(pairs) == len(set(notes("server").values())) == 2
    until(lambda: not any(os.path.exists(server) for _, server in pairs))
