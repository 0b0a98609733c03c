"""`with claim_best_gpu()`, through the real bindings."""

import os
import signal
from textwrap import dedent

import pytest

from tests.standin import Card
from tests.support import GIB, cli, holder, mask_for, output, python, python_job, run, status

PRELUDE = """
        import os, threading, warnings
        from gpuselect import *
        from gpuselect._devices.nvidia import cuda
        def mask(): return os.environ.get("CUDA_VISIBLE_DEVICES")
"""


def printed(code, **environment):
    return output(python(PRELUDE + code, **environment)).splitlines()


@pytest.fixture
def b_is_best(driver):
    return driver([Card(used=9 * GIB), Card()])


def test_before_cuda_the_mask_is_narrowed_and_restored(b_is_best):
    assert printed("""
        before = dict(os.environ)
        with claim_best_gpu() as gpu:
            print(gpu.index, gpu.ordinal, gpu.torch_device, mask(), current_gpu() is gpu)
        print(dict(os.environ) == before, current_gpu())
    """) == ["1 0 cuda:0 1 True", "True None"]
    assert b_is_best.calls() == []


def test_importing_gpuselect_keeps_torchs_check_from_starting_cuda(b_is_best):
    variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    assert printed(f"\n        print(os.environ[{variable!r}])") == ["1"]
    assert variable not in output(cli("run", "--", "env"))


@pytest.mark.parametrize("claim", ["claim_best_gpu().acquire()", "pin_worker()"])
def test_a_claim_after_cuda_is_refused_before_it_waits(b_is_best, claim):
    holder("-g2")
    error = python(f"{PRELUDE}\n        cuda.visible_devices(); {claim}").stderr.splitlines()[-1]
    assert all(each in error for each in ("UsageError", "allow_late=True", "gpuselect run"))


def test_a_late_claim_makes_its_gpu_current_and_gives_children_its_mask(b_is_best):
    result = python(
        PRELUDE
        + """
        cuda.visible_devices()
        with claim_best_gpu(allow_late=True) as gpu, claim_best_gpu() as inner:
            print(gpu.index, gpu.torch_device, inner.torch_device, get_device(), flush=True)
            os.system("printenv CUDA_VISIBLE_DEVICES")
        print(get_device(), mask())
    """
    )
    assert (output(result).splitlines(), result.stderr) == (
        ["1 cuda:1 cuda:1 1", "1", "None None"],
        "",
    )


@pytest.mark.parametrize(
    ("start", "count"),
    [
        ("env", 2),
        ("gpuselect run -g2 --", 1),
        ("env SLURM_JOB_ID=7 SLURM_JOB_GPUS=0,1", 1),
        ("env RANK=0 LOCAL_RANK=0 WORLD_SIZE=1", 1),
    ],
)
def test_a_claim_after_cuda_is_fine_in_a_rank_or_among_ones_own_gpus(b_is_best, start, count):
    code = f"cuda.visible_devices(); print(len(claim_gpus({count}).acquire()))"
    assert output(run(*start.split(), "python", "-c", dedent(PRELUDE) + code)) == str(count)


def test_a_second_block_gets_only_what_cuda_still_sees(b_is_best):
    assert printed("""
        warnings.simplefilter("error")
        with claim_best_gpu(only=0): cuda.visible_devices()
        with claim_best_gpu() as gpu: print(gpu.index, gpu.ordinal, get_device())
        try: claim_gpus(2).acquire()
        except NoSuchGpuError as error: print("CUDA had started" in str(error))
    """) == ["0 0 0", "True"]


def test_two_threads_get_a_gpu_each_in_cudas_order(driver):
    driver([Card(name="Old"), Card(name="New", speed=9)])
    assert printed("""
        both, seen = threading.Barrier(2), []
        def work():
            with claim_best_gpu() as gpu:
                both.wait()
                seen.append((gpu.index, gpu.ordinal, get_device(), current_gpu().index, mask()))
                both.wait()
        threads = [threading.Thread(target=work) for _ in range(2)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        print(sorted(seen))
    """) == ["[(0, 1, 1, 0, None), (1, 0, 0, 1, None)]"]


def test_cuda_starting_while_the_main_thread_waits(driver):
    driver([Card(), Card()])
    others = holder("-g2")
    job = python_job(
        PRELUDE
        + """
        def start(): input(); cuda.visible_devices(); print("started")
        threading.Thread(target=start).start()
        with claim_best_gpu(only=1, allow_late=True) as gpu:
            print(gpu.ordinal, get_device(), mask())
    """
    )
    job.says("waiting for")
    job.tell()
    job.line()
    others.finish()
    assert job.line() == "1 1 1"


def test_a_forked_child_neither_ends_nor_prolongs_the_block(one_gpu):
    job = python_job("""
        import gpuselect, os, signal
        with gpuselect.claim_best_gpu():
            reader, writer = os.pipe()
            if child := os.fork():
                os.read(reader, 1)
                print("the child has left"); input()
        if not child:
            os.write(writer, b"."); signal.pause()
        print("the parent has left"); input()
    """)
    job.line()
    assert mask_for() == 75
    job.tell()
    job.line()
    assert mask_for() == "0"


def test_a_forked_child_reads_nvml_and_claims_inside_its_parent(driver):
    driver([Card(), Card(), Card()])
    assert printed("""
        with claim_gpus(2, only="1,2"):
            if os.fork() == 0:
                with claim_best_gpu(timeout=0) as gpu: print(gpu.index, mask(), flush=True)
                os._exit(0)
            os.wait()
    """) == ["1 1"]


def test_as_a_decorator(one_gpu):
    assert printed("""
        import asyncio
        @claim_best_gpu()
        def plain(depth): return plain(depth - 1) if depth else mask()
        @claim_best_gpu()
        def generator(): yield mask()
        @claim_best_gpu()
        async def coroutine(): return mask()
        print(mask(), plain(2), *generator(), asyncio.run(coroutine()), mask(), plain.__name__)
    """) == ["None 0 0 0 None plain"]


def test_from_a_notebook(one_gpu):
    job = python_job(
        PRELUDE
        + """
        import gc
        claim = claim_best_gpu()
        print(claim.acquire() is claim.acquire()); input()
        thread = threading.Thread(target=claim.release); thread.start(); thread.join()
        claim.release(); print(mask()); input()
        claim_best_gpu().acquire(); gc.collect(); print(); input()
    """
    )
    for line, others_get in [("True", 75), ("None", "0"), ("", 75)]:
        assert (job.line(), mask_for()) == (line, others_get)
        job.tell()


def test_releasing_out_of_order_restores_the_first_mask(machine):
    machine("dgx-1")
    assert printed(
        """
        outer, inner = claim_gpus(2), claim_best_gpu()
        outer.acquire(); inner.acquire()
        outer.release(); print(mask())
        inner.release(); print(mask())
        """,
        CUDA_VISIBLE_DEVICES="5,4",
    ) == ["4", "5,4"]


def test_optional_forgives_only_the_lack_of_any_gpu(driver):
    code = """
        try:
            with claim_best_gpu(optional=True, min_cc=9) as gpu: print(gpu.torch_device, gpu.uuid)
        except NoSuchGpuError: print("refused")
    """
    driver([Card()])
    assert printed(code) == ["refused"]
    assert printed(code, CUDA_VISIBLE_DEVICES="") == ["cpu None"]
    driver([], init_error=9)
    assert printed(code) == ["cpu None"]


def test_nothing_stays_claimed_after_an_error_or_ctrl_c(machine):
    machine("pcie-server")
    holder()
    job = python_job(
        PRELUDE
        + """
        def fails(**request):
            try:
                with claim_gpus(request.pop("count", 1), **request): 1 / 0
            except BaseException as error:
                print(type(error).__name__, isinstance(error, TimeoutError))
        fails(); fails(policy=lambda gpu: gpu.nonsense); fails(count=4, timeout=0); fails(count=4)
        input()
    """
    )
    assert [job.line() for _ in range(3)] == [
        "ZeroDivisionError False",
        "AttributeError False",
        "GpuBusyError True",
    ]
    job.says("waiting for")
    job.signal(signal.SIGINT)
    assert job.line() == "KeyboardInterrupt False"
    assert (len(status()["claims"]), status()["waiting"]) == (1, [])


def test_current_gpu_under_run(machine):
    machine("dgx-1")
    code = "import gpuselect; gpu = gpuselect.current_gpu(); print(gpu.index, gpu.torch_device)"
    assert output(cli("run", "--only=6", "--", "python", "-c", code)) == "6 cuda:0"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_bind_cpu_keeps_within_the_allowed_cpus_and_is_undone(driver):
    allowed = sorted(os.sched_getaffinity(0))
    driver([Card(cpus=allowed[-1:]), Card(cpus=[allowed[-1] + 1]), Card(unsupported={"affinity"})])
    assert printed("""
        for index in range(3):
            with claim_best_gpu(only=index, bind_cpu=True): print(sorted(os.sched_getaffinity(0)))
    """) == [str(allowed[-1:]), str(allowed), str(allowed)]


def test_every_public_name_resolves_and_import_loads_nothing():
    code = """
        import sys, gpuselect
        slow = ("gpuselect.", "filelock", "pynvml")
        print([name for name in sys.modules if name.startswith(slow)])
        print(all(getattr(gpuselect, name) for name in gpuselect.__all__))
    """
    assert output(python(code)).split() == ["[]", "True"]


def test_optional_says_why_it_fell_back_to_the_cpu(driver):
    driver([Card()])
    code = "import gpuselect\nfor _ in 'ab': gpuselect.claim_best_gpu(optional=True).acquire()"
    (line,) = python(code, CUDA_VISIBLE_DEVICES="").stderr.splitlines()
    assert "using the CPU" in line and "CUDA_VISIBLE_DEVICES" in line
