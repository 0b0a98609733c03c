import functools
import os
import signal
import threading

import pytest
from distributed import Client, LocalCluster, SchedulerPlugin

from gpuselect import GpuBusyError, GpuWorkerPlugin, UsageError, get_device
from gpuselect._devices.nvidia.cuda import visible_devices
from tests.standin import Card
from tests.support import GIB, PATIENCE, holder, output, python, status
from tests.workers import tasks


@pytest.fixture
def cluster(tmp_path):
    return functools.partial(
        LocalCluster,
        host="127.0.0.1",
        dashboard_address=None,
        threads_per_worker=2,
        local_directory=tmp_path,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


class Departure(SchedulerPlugin):
    def __init__(self):
        self.noticed = threading.Event()

    def remove_worker(self, scheduler, worker, **_):
        self.noticed.set()


def on_each_worker(client, task):
    workers = client.nthreads()
    return [client.submit(task, workers=[each], pure=False) for each in workers]


def holders():
    return sorted(claim["pid"] for claim in status()["claims"])


def test_a_clusters_life(cluster):
    with cluster(n_workers=2) as workers, Client(workers) as client:
        client.register_plugin(GpuWorkerPlugin(only="1,3"))
        seen = client.gather(on_each_worker(client, tasks.look))
        assert sorted((each.index, each.mask) for each in seen) == [(1, "1"), (3, "3")]
        assert holders() == sorted(each.pid for each in seen)

        departure = Departure()
        workers.scheduler.add_plugin(departure)
        os.kill(seen[0].pid, signal.SIGKILL)
        assert departure.noticed.wait(PATIENCE)
        client.wait_for_workers(2)
        heirs = client.gather(on_each_worker(client, tasks.look))
        assert sorted(each.mask for each in heirs) == ["1", "3"]
        assert holders() == sorted(each.pid for each in heirs)
        assert seen[0].pid not in holders()

        # With one GPU for two workers, the second says so, and runs nothing.
        with pytest.raises(GpuBusyError):
            client.register_plugin(GpuWorkerPlugin(only=0, timeout=0))
        errors = {type(each.exception()) for each in on_each_worker(client, tasks.look)}
        assert errors == {type(None), GpuBusyError}

        client.register_plugin(GpuWorkerPlugin(only=0, memory="10G"))
        seen = client.gather(on_each_worker(client, tasks.look))
        assert [(each.mask, each.budget) for each in seen] == [("0", 10 * GIB)] * 2

        client.unregister_worker_plugin("gpuselect")
        assert set(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == {None}
        assert holders() == []


def test_tasks_get_the_device_when_cuda_has_started_too_soon(cluster, driver):
    driver([Card(), Card()])
    holder("--only=0")
    with cluster(n_workers=1) as workers, Client(workers) as client:
        client.run(visible_devices)
        client.register_plugin(GpuWorkerPlugin())
        assert client.submit(get_device).result() == 1
    assert len(holders()) == 1


def test_workers_that_share_a_process_are_refused(cluster):
    with (
        cluster(n_workers=1, processes=False, protocol="tcp") as workers,
        Client(workers) as client,
    ):
        with pytest.raises(UsageError, match="processes=True"):
            client.register_plugin(GpuWorkerPlugin())
        assert isinstance(client.submit(int).exception(), UsageError)


@pytest.mark.parametrize("options", [{"memory": "lots"}, {"timeout": float("inf")}])
def test_a_bad_request_fails_in_the_client(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        GpuWorkerPlugin(**options)


def test_all_else_works_without_dask():
    code = """
        import sys
        sys.modules["distributed"] = None
        from gpuselect import *
        try:
            from gpuselect import GpuWorkerPlugin
        except ImportError as error:
            print(error)
    """
    assert "needs Dask" in output(python(code))
