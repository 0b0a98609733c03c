"""The stand-in libraries answer the real bindings as the real driver was seen to."""

import json
import subprocess
import sys

import pytest

from tests.devices.children import python
from tests.standin import GIB, MIB, Card

NVML = """
import json, os, pynvml
pynvml.nvmlInit()
def ask(name, *arguments):
    try:
        return getattr(pynvml, "nvmlDeviceGet" + name)(*arguments)
    except pynvml.NVMLError as error:
        return f"error {error.value}"
handles = [ask("HandleByIndex", index) for index in range(ask("Count"))]
def answer(*values):
    print(json.dumps(values), flush=True)
"""

# Plain ctypes starts several times faster than the binding, which other tests go through.
MASK = """
import ctypes, json, os, sys
for mask in json.loads(sys.argv[1]):
    if os.fork() == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
        cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        status = cuda.cuInit(0)
        cuda.cuDeviceGetCount(ctypes.byref(count))
        print(status, count.value, flush=True)
        os._exit(0)
    os.wait()
"""


def nvml(code):
    return json.loads(python(NVML, code))


def test_memory_and_processes(driver):
    driver([Card(used=GIB, processes=[(7, 2 * GIB), (8, None)], graphics=[(9, GIB)])])
    old, new, compute, graphics = nvml("""
        old, new = (ask("MemoryInfo", handles[0], v) for v in (None, pynvml.nvmlMemory_v2))
        lists = (ask(kind + "RunningProcesses", handles[0]) for kind in ("Compute", "Graphics"))
        answer([old.free, old.used], [new.free, new.used, new.reserved],
               *([[p.pid, p.usedGpuMemory] for p in listed] for listed in lists))
    """)
    assert old == [76 * GIB - 512 * MIB, 4 * GIB + 512 * MIB]
    assert new == [76 * GIB - 512 * MIB, 4 * GIB, 512 * MIB]
    assert (compute, graphics) == ([[7, 2 * GIB], [8, None]], [[9, GIB]])


def test_faults_and_slices(driver):
    part = Card(total=20 * GIB)
    old = Card(unsupported={"memory_v2"})
    driver([Card(fault="lost"), Card(fault="forbidden"), Card(slices=[None, part]), old])
    assert nvml("""
        lost, forbidden, parent, old = handles
        gap, part = (ask("MigDeviceHandleByIndex", parent, index) for index in range(2))
        answer(ask("UUID", lost), forbidden, ask("MemoryInfo", parent), gap,
               ask("MemoryInfo", old, pynvml.nvmlMemory_v2),
               ask("UUID", part), ask("GpuInstanceId", part))
    """) == ["error 15", "error 4", "error 4", "error 6", "error 13", part.uuid, 2]
    assert part.uuid.startswith("MIG-")


def test_topology_is_answered_and_logged(driver):
    machine = driver([Card(nvlinks={1: 1}, pcie={1: 10}, cpus=[1, 64]), Card(nvswitch=1)])
    assert nvml("""
        a, b = handles
        answer(ask("TopologyCommonAncestor", b, a), list(ask("CpuAffinity", a, 2)),
               [ask("NvLinkRemoteDeviceType", b, link) for link in range(3)],
               ask("NvLinkRemotePciInfo", a, 0).busId == ask("PciInfo", b).busId,
               ask("FieldValues", b, [147])[0].value.uiVal)
    """) == [10, [2, 1], [2, 0, "error 2"], True, 1]
    assert machine.calls()[:2] == [
        "nvmlDeviceGetTopologyCommonAncestor",
        "nvmlDeviceGetCpuAffinity",
    ]


def test_health(driver):
    driver([Card(ecc_errors=3, remapped_rows=(1, 2, 0, 1), retired_pages_pending=True)])
    assert nvml("""
        answer(ask("TotalEccErrors", handles[0], 1, 0), ask("RemappedRows", handles[0]),
               ask("RetiredPagesPendingStatus", handles[0]))
    """) == [3, [1, 2, 0, 1], 1]


def test_a_running_process_sees_every_save(driver):
    machine = driver([Card()])
    code = NVML + "while input(): print(ask('UtilizationRates', handles[0]).gpu, flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        for percent in range(10, 60):
            machine.cards[0].utilization = percent
            machine.save()
            child.stdin.write("again\n")
            assert int(child.stdout.readline()) == percent
        child.stdin.write("\n")


def test_a_forked_child_must_start_nvml_again_and_cannot_use_cuda(driver):
    driver([Card()])
    assert nvml("""
        from cuda.bindings import driver
        before = int(driver.cuDeviceGetCount()[0])
        driver.cuInit(0)
        if os.fork() == 0:
            stale = ask("Count")
            pynvml.nvmlInit()
            answer(before, stale, ask("Count"), int(driver.cuDeviceGetCount()[0]))
            os._exit(0)
        os.wait()
    """) == [3, "error 1", 1, 3]


def test_masks_are_read_as_the_real_driver_reads_them(driver):
    uuid = driver([Card()]).cards[0].uuid
    outcomes = {
        "0 1": "0| 0|0 |0,|+0|00|0gpu|0;1|0 1|0.5|0,1|0,-1|0,x|0,1,0|{0}|{0} |{0}x|{0:.5}|{1}"
        "|{0},0|0,{0}|{0},GPU-ffffffff",
        "100 0": '|,0|1,0|-1|-1,0|"0"|[0]|all|none|NoDevFiles|GPU-|{2}| {0}|GPU-ffffffff,{0}',
        "101 0": "0,0|{0},{0}",
    }
    for outcome, spellings in outcomes.items():
        masks = spellings.format(uuid, uuid.upper(), uuid.lower()).split("|")
        seen = python(MASK, arguments=[json.dumps(masks)]).splitlines()
        assert dict(zip(masks, seen, strict=True)) == dict.fromkeys(masks, outcome)


@pytest.mark.parametrize(("order", "expected"), [("FASTEST_FIRST", [2, 0]), ("PCI_BUS_ID", [0, 2])])
def test_cuda_skips_a_lost_card_and_sorts(driver, monkeypatch, order, expected):
    cards = driver([Card(), Card(fault="lost"), Card(speed=1)]).cards
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    seen = python("from gpuselect._devices.nvidia import cuda; print(*cuda.visible_devices())")
    assert seen.split() == [cards[index].uuid[4:].replace("-", "") for index in expected]
