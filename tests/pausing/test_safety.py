"""The rules on what may be paused and restored."""

import pytest

from gpuselect._base.host_memory import HostRoom, host_room
from gpuselect._base.records import Process
from gpuselect._devices.gpu import Gpu, GpuProcess
from gpuselect._pausing import safety
from gpuselect._scheduling.load import Owner
from tests.support import GIB, MIB

JOB = [Process(10, 0, ""), Process(11, 0, "")]
OWNERS = {pid: Owner(Process(pid, 0, "")) for pid in (10, 11, 20)}


def gpu(index, *processes, hidden=0):
    listed = tuple(GpuProcess(*each) for each in processes)
    used = sum(each.memory or 0 for each in listed) + hidden
    sizes = {"memory_total": 80 * GIB, "memory_free": 80 * GIB - used, "memory_reserved": 0}
    return Gpu(index=index, uuid=f"GPU-{index}", name="", processes=listed, **sizes)


def judge(*gpus, in_container=False):
    return safety.judge_gpu_use(JOB, ["GPU-0", "GPU-1"], gpus, OWNERS, in_container)


def test_one_process_may_use_several_gpus_beside_other_jobs():
    use = judge(gpu(0, (10, GIB), (20, GIB)), gpu(1, (10, 2 * GIB)), gpu(2, (20, GIB)))
    assert use == ({JOB[0]}, {"GPU-0": GIB, "GPU-1": 2 * GIB}, None)


@pytest.mark.parametrize(
    ("gpus", "obstacle"),
    [
        ([gpu(0, (10, GIB)), gpu(1, (11, GIB))], "2 of its processes"),
        ([gpu(0), gpu(2, (10, GIB))], "also uses GPU 2"),
        ([gpu(0, (10, GIB, True))], "graphics"),
        ([gpu(0, (10, None))], "does not show"),
        ([Gpu(index=0, uuid="GPU-0", name="")], "does not show"),
    ],
)
def test_obstacles(gpus, obstacle):
    assert obstacle in judge(*gpus).obstacle


@pytest.mark.parametrize("unclear", [gpu(0, (9999, GIB)), gpu(0, hidden=GIB)])
def test_in_a_container_memory_of_unknown_origin_may_be_the_jobs(unclear):
    assert judge(unclear).obstacle is None
    assert "does not show" in judge(unclear, in_container=True).obstacle


def test_host_memory_needs_a_margin_and_counts_other_pauses():
    assert safety.host_obstacle(20 * GIB, HostRoom(22 * GIB)) is None
    assert "free memory" in safety.host_obstacle(20 * GIB, HostRoom(21 * GIB))
    assert "cgroup" in safety.host_obstacle(20 * GIB, HostRoom(30 * GIB, True), promised=10 * GIB)


def test_a_job_that_nearly_fills_its_gpu_can_still_come_back():
    assert safety.room_to_restore(GIB, gpu(0)) == GIB + 512 * MIB
    assert safety.room_to_restore(80 * GIB - 100 * MIB, gpu(0)) == 80 * GIB - 50 * MIB


@pytest.mark.parametrize(
    ("files", "room"),
    [
        ({"proc/1/cgroup": "0::/a/b", "a/b/memory.max": "max"}, HostRoom(10240)),
        (
            {
                "proc/1/cgroup": "0::/a/b",
                "a/b/memory.max": "9000",
                "a/memory.high": "5000",
                "a/memory.current": "4000",
                "a/memory.stat": "anon 3000\nactive_file 300\ninactive_file 700",
            },
            HostRoom(2000, True),
        ),
        (
            {
                "proc/1/cgroup": "5:cpu:/other\n4:memory:/docker/f00",
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.usage_in_bytes": "1000",
            },
            HostRoom(4000, True),
        ),
    ],
)
def test_the_tightest_limit_decides_the_hosts_room(tmp_path, files, room):
    for name, text in {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 10 kB", **files}.items():
        path = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert host_room(1, tmp_path) == room
