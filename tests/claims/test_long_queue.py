"""The work of each waiter stays small, so that hundreds cannot keep a machine busy for good."""

import math
import os
from unittest.mock import Mock

import pytest

from gpuselect._base import proc
from gpuselect._base.config import load_settings
from gpuselect._base.records import Requirements, Waiter
from gpuselect._claims import place as place_module
from gpuselect._claims.place import Place
from gpuselect._claims.site import read_waiters
from gpuselect._devices.backend import find_backend
from gpuselect._scheduling.forecast import Watch
from gpuselect._scheduling.plan import Start
from gpuselect._store.folder import Folder
from gpuselect._store.names import waiter_name
from gpuselect._store.scan import scan
from gpuselect._store.waiters import WaiterFiles
from tests.support import Job, until


class Queue:
    def __init__(self, folder):
        self.folder, self.settings, self.files = folder, load_settings(), []
        self.machine = find_backend(None, self.settings.machine).read(math.inf)

    def new_waiter(self, process=None):
        ticket, gpus = len(self.files) + 1, (self.machine.gpus[0].uuid,)
        return Waiter(f"{ticket:08x}", os.geteuid(), ticket, process, Requirements(1, gpus))

    def add(self, process=None):
        self.files.append(WaiterFiles(self.folder, self.new_waiter(process)))
        return self.files[-1]

    def plan(self, place, waiter):
        contents = scan(self.folder)
        return place.planner.plan(
            waiter, self.machine, self.settings, self.folder, contents, 0, None
        )


@pytest.fixture
def queue(one_gpu, tmp_path):
    with Folder(str(tmp_path / "queue"), create=True) as folder:
        yield (made := Queue(folder))
        for files in made.files:
            files.remove()


def freeze(files):
    files.promise_next_look(-60)


def test_a_few_plans_get_past_many_waiters_that_froze_at_once(queue, monkeypatch):
    ahead = [queue.add() for _ in range(50)]
    place, last = Place(), queue.new_waiter()
    assert not isinstance(queue.plan(place, last).verdicts[last.id], Start)
    for files in ahead:
        freeze(files)
    monkeypatch.setattr(place_module, "make_plan", make_plan := Mock(wraps=place_module.make_plan))
    assert isinstance(queue.plan(place, last).verdicts[last.id], Start)
    assert make_plan.call_count == 3


@pytest.mark.parametrize(
    ("state", "seconds_late", "is_stopped"),
    [("R", 60, False), ("R", 200, True), ("S", 5, False), ("S", 60, True), ("T", 0, True)],
)
def test_a_waiter_that_only_lacks_a_processor_may_be_later(queue, state, seconds_late, is_stopped):
    job = Job("sh", "-c", "while :; do :; done") if state == "R" else Job("cat")
    if state == "T":
        job.stop()
    process = proc.find(job.pid)
    until(lambda: proc.state(process) == state)
    queue.add(process).promise_next_look(-seconds_late)
    (found,) = read_waiters(queue.folder, scan(queue.folder))
    assert found.is_stopped == is_stopped


@pytest.mark.parametrize("event", ["the one ahead freezes", "its own record is deleted"])
def test_a_waiter_far_back_sleeps_on_until_it_cannot_rely_on_being_woken(queue, monkeypatch, event):
    ahead, place, last = queue.add(), Place(), queue.new_waiter()
    place.enqueue(queue.folder, last)
    naps = []

    def nap(*_, **__):
        naps.append(None)
        if len(naps) == 3 and event == "the one ahead freezes":
            freeze(ahead)
        elif len(naps) == 3:
            queue.folder.remove(waiter_name(last.ticket, last.id))
        return len(naps) > 3

    monkeypatch.setattr(place_module.Wakeup, "sleep", nap)
    watch = Watch(place=500, waiters=[ahead.waiter])
    was_woken = place.sleep(queue.folder, watch, queue.machine, math.inf)
    place.leave()
    assert (was_woken, len(naps)) == (False, 3)
