"""The Hydra launcher, from the wheel, with real Hydra."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from gpuselect._sweeps.handles import SubmitOptions
from tests.samples import install_wheel
from tests.support import GIB, Job, cli, holder, output, run, status
from tests.sweeps.helpers import cancel_unfinished, jobs, kill, lines_of, states, stored, until

SCRIPT = """
import multiprocessing, os, pathlib, signal, sys, time
import hydra
import helper

helper.SETTING = "set at the top"

class Unpicklable(Exception):
    def __init__(self, a, b): super().__init__(a)

class GpuArray:
    __cuda_array_interface__ = {}
    def get(self): return pathlib.PurePath("on the host")

def double(number):
    return 2 * number

@hydra.main(version_base=None)
def main(config):
    print("printed", config.do)
    if config.do == "raise":
        raise KeyError("the job's own")
    if config.do == "unpicklable":
        raise Unpicklable("odd", 2)
    if config.do == "array":
        return {"loss": GpuArray()}
    if config.do == "lock":
        return multiprocessing.Lock()
    if config.do == "exit":
        sys.exit()
    if config.do == "wait":
        signal.signal(signal.SIGTERM, lambda *_: ended.append(1))
        ended = []
        print(os.getpid(), file=open("started", "a"), flush=True)
        while not ended:
            time.sleep(0.02)
    assert hydra.utils.get_class("__main__.Unpicklable")
    if config.do == "spawn":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(double, [2]) == 4
    return [config.do, os.environ["CUDA_VISIBLE_DEVICES"], helper.SETTING]

if __name__ == "__main__":
    main()
"""
# A sweeper's view of the results. The basic sweeper itself only raises the first error.
HELPER = """
import json
from hydra.core.plugins import Plugins
Plugins.instance()
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

def sweep(self, arguments, original=BasicSweeper.sweep):
    def launch(*arguments, original=self.launcher.launch, **keywords):
        results = original(*arguments, **keywords)
        values = [each._return_value for each in results]
        json.dump([each if isinstance(each, list) else repr(each) for each in values], open("results", "w"))
        return results
    self.launcher.launch = launch
    return original(self, arguments)

BasicSweeper.sweep = sweep
"""  # noqa: E501
MULTIRUN = [sys.executable, "code/train.py", "-m", "hydra/launcher=gpuselect"]
MULTIRUN += ["hydra.sweep.dir='out put'", "hydra.sweep.subdir=${hydra:job.num}"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install_wheel(tmp_path_factory.mktemp("site"))


@pytest.fixture(autouse=True)
def project(claims_dir, site, machine, tmp_path, monkeypatch):
    machine("pcie-server")
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.chdir(tmp_path)
    Path("code").mkdir()
    Path("code/train.py").write_text(SCRIPT)
    Path("code/helper.py").write_text(HELPER)
    yield
    cancel_unfinished()


def results():
    return json.loads(Path("results").read_text())


def test_its_keys_are_those_of_submit_all_and_it_imports_gpuselect_only_to_launch(site):
    code = """import sys, hydra_plugins.gpuselect_launcher as launcher
print(launcher.__file__, "gpuselect" in sys.modules, *launcher._KEYWORDS.split())"""
    path, is_imported, *keys = output(run(sys.executable, "-c", code)).split()
    assert (path.startswith(str(site)), is_imported) == (True, "False")
    assert set(keys) == set(SubmitOptions.__annotations__)


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_multirun_is_one_sweep(is_guarded):
    if not is_guarded:
        Path("code/train.py").write_text(SCRIPT.replace('__name__ == "__main__"', "True"))
    holder("--only=2")
    output(run(*MULTIRUN, "+do=a,b", "hydra.launcher.only=[2,3]", "hydra.launcher.memory=4G"))
    assert results() == [[each, "3", "set at the top"] for each in "ab"]
    assert len({(job["sweep"], job["label"], job["memory"]) for job in jobs()}) == 1
    assert (len(jobs()), jobs()[0]["label"], jobs()[0]["memory"]) == (2, "train", 4 * GIB)
    logs = [Path(f"out put/{n}/gpuselect.log").read_text() for n in (0, 1)]
    assert [log.splitlines()[-1] for log in logs] == ["printed a", "printed b"]
    assert "gpuselect" not in logs[0]
    assert Path("out put/1/.hydra/config.yaml").read_text() == "do: b\n"


def test_exceptions_reach_hydra_and_fail_their_jobs():
    result = run(
        *MULTIRUN, "+do=raise,unpicklable,exit,spawn,array,lock", "hydra.launcher.retries=1"
    )
    assert (result.returncode, "the job's own" in result.stderr) == (1, True)
    raised, unpicklable, exited, fine, array, lock = results()
    assert ("on the host" in array, lock) == (True, "None")
    assert (raised, fine[0]) == ('KeyError("the job\'s own")', "spawn")
    assert ("Unpicklable('odd')" in unpicklable, "returned nothing" in exited) == (True, True)
    assert [job["attempts"] for job in jobs()] == [2, 2, 1, 1, 1, 1]
    assert jobs()[0]["error"] == 'KeyError: "the job\'s own"'


def test_a_job_that_is_cancelled_or_killed_is_a_failure_even_if_it_returns():
    sweep = Job(*MULTIRUN, "+do=wait", "+n=1,2", "hydra.launcher.jobs=1")
    until(lambda: lines_of("started"))
    output(cli("cancel", next(iter(stored()))))
    kill(int(until(lambda: lines_of("started")[1:])[0]))
    assert (sweep.finish().returncode, states()) == (1, ["cancelled", "failed"])
    assert ["is cancelled" in results()[0], "is failed" in results()[1]] == [True, True]


def test_ctrl_c_cancels_the_sweep():
    sweep = Job(*MULTIRUN, "+do=wait", "+n=1,2,3", "hydra.launcher.gpus=4")
    until(lambda: lines_of("started"))
    os.killpg(sweep.pid, signal.SIGINT)
    assert sweep.finish().returncode != 0
    assert (states(), len(lines_of("started"))) == (["cancelled"] * 3, 1)
    assert status()["claims"] == []


def test_a_wrong_value_is_refused_before_anything_is_queued():
    result = run(*MULTIRUN, "+do=a", "hydra.launcher.memory=lots")
    assert (result.returncode, "memory: " in result.stderr, jobs()) == (1, True, [])
