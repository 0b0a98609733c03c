"""Real jobs compete for eight described GPUs while some are killed, and a witness checks them.

python -m tests.stress --claims 10000 --kills 1000
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter

from gpuselect import GpuBusyError, claim_gpus
from gpuselect._cli.main import main as command
from tests import witness

# How many GPUs, and what percent of each. 100 is an exclusive claim.
REQUESTS = [(1, 100)] * 4 + [(2, 100), (3, 100), (8, 100), (1, 10), (1, 30), (1, 60), (2, 40)]
PATIENCE = 60
STARVED = 75
OUTCOMES = {
    0: "served",
    -signal.SIGKILL: "killed",
    witness.OVERLAP: "overlaps",
    witness.WRONG_SET: "wrong sets",
    STARVED: "starved",
}


def job(folder, count, percent, seconds, as_command):
    memory = None if percent == 100 else f"{percent}%"
    if as_command:
        request = [f"-g{count}", f"--timeout={PATIENCE}", *([f"--memory={memory}"] * bool(memory))]
        work = [sys.executable, "-S", witness.__file__, folder, count, percent, seconds]
        return command(["run", *request, "--", *map(str, work)])
    try:
        with claim_gpus(count, memory=memory, timeout=PATIENCE):
            return witness.occupy(folder, count, percent, seconds)
    except GpuBusyError:
        return STARVED


def start(folder, dice):
    arguments = (*dice.choice(REQUESTS), dice.uniform(0, 0.01), dice.random() < 0.2)
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        status = job(folder, *arguments)
    except BaseException:
        traceback.print_exc(file=sys.stdout)
        sys.stdout.flush()
    finally:
        os._exit(status)


def stress(folder, claims, kills, at_once, seed):
    dice, tally, running, longest = random.Random(seed), Counter(), {}, 0.0
    while running or tally["served"] < claims:
        unfinished = tally["served"] < claims or tally["killed"] < kills
        while unfinished and len(running) < at_once:
            running[start(folder, dice)] = time.monotonic()
        if tally["killed"] < kills and dice.random() < 1.2 * kills / claims:
            # The oldest jobs are the holders, and the newest are in the middle of their first look.
            jobs = list(running)
            os.kill(dice.choice([*jobs[:3], *jobs[-2:], dice.choice(jobs)]), signal.SIGKILL)
        pid, status = os.wait()
        longest = max(longest, time.monotonic() - running.pop(pid))
        outcome = OUTCOMES.get(os.waitstatus_to_exitcode(status), "crashed")
        tally[outcome] += 1
        if outcome not in ("served", "killed"):
            claims = kills = 0
    return tally, longest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"claims": 10000, "kills": 1000, "at-once": 24, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ |= {"GPUSELECT_DIR": f"{folder}/claims", "GPUSELECT_MACHINE": "dgx-a100"}
        claim_everything = claim_gpus(8, timeout=PATIENCE)
        with claim_everything:
            pass
        tally, longest = stress(folder, **vars(options))
        with claim_everything:
            files = len(os.listdir(f"{folder}/claims/described"))
    print(json.dumps({**tally, "longest job, s": round(longest, 2), "files at the end": files}))
    return not tally.keys() <= {"served", "killed"}


if __name__ == "__main__":
    sys.exit(main())
