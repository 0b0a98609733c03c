"""Run the benchmarks, on eight stand-in GPUs unless --real is given."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    choice,
    handover,
    history,
    holders,
    hosts,
    mps,
    simulator,
    startup,
    submit,
    suite,
    sweep,
    wrapper,
)
from tests import standin

BENCHMARKS = {
    "start": startup.command_start,
    "claim": startup.claim_and_release,
    "mpirun": wrapper.added_to_a_launch,
    "handover": handover.five_waiting,
    "waiter": handover.cost_of_a_waiter,
    "queue": handover.long_queues,
    "lab": simulator.lab_queue,
    "choice": choice.set_choice,
    "history": history.long_history,
    "holders": holders.idle_holders,
    "submit": submit.long_lists,
    "steps": submit.steps,
    "submissions": submit.many_submissions,
    "running": submit.running_jobs,
    "hosts": hosts.spread_list,
    "pytest": suite.cost_for_each_test,
}
NEED_A_REAL_GPU = {
    "sweep": sweep.pytorch_sweep,
    "auto": sweep.measured_budgets,
    "mps": mps.small_jobs,
    "mps-auto": mps.measured_small_jobs,
    "short": mps.short_jobs,
    "ranks": mps.ranks,
    "large": mps.large_jobs,
    "suite": suite.pytorch_suite,
}
BENCHMARKS |= NEED_A_REAL_GPU


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--real", action="store_true", help="use this machine's idle GPUs")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    names = options.names or [
        name for name in BENCHMARKS if options.real or name not in NEED_A_REAL_GPU
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # The queue benchmark claims under other accounts.
        os.chmod(scratch, 0o1777)
        if not options.real:
            cards = [standin.Card(nvswitch=12) for _ in range(8)]
            driver = standin.Driver(standin.build(Path(scratch)), Path(scratch, "state"), cards)
            # The loader reads its path only as a process starts.
            again = [sys.executable, "-m", "benchmarks", "--real", *names]
            return subprocess.call(again, env=os.environ | driver.environment)
        # gpurun keeps its locks in HOME.
        os.environ |= {"GPUSELECT_DIR": f"{scratch}/claims", "HOME": scratch}
        os.environ["GPUSELECT_JOBS_DIR"] = f"{scratch}/jobs"
        os.environ["GPU_GATE_LOCK_DIR"] = scratch
        for name in names:
            for what, tool, figure in BENCHMARKS[name]():
                print(f"{what:<36} {tool:<24} {figure}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
