"""Real jobs compete for eight described GPUs while some are killed, and a witness checks them.

python -m tests.stress --claims 10000 --kills 1000 [--accounts 4] [--last-release 0.1]
    [--supervised 0.3]
"""

import argparse
import glob
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter

from gpuselect import GpuBusyError, claim_gpus
from gpuselect._base.proc import all_pids, environment, find, program_name, send_signal
from gpuselect._claims.job_processes import DISPATCHER_NAME, SUPERVISOR_NAME
from gpuselect._cli.main import main as command
from gpuselect._history import logs
from gpuselect._store.folder import Folder
from gpuselect._sweeps.journal import Submission
from tests import releases, witness
from tests.other_user import become_user, load_everything

# How many GPUs, and what percent of each. 100 is an exclusive claim.
REQUESTS = [(1, 100)] * 4 + [(2, 100), (3, 100), (8, 100), (1, 10), (1, 30), (1, 60), (2, 40)]
PATIENCE = 60
STARVED = 75
FIRST_ACCOUNT = 61001
OUTCOMES = {
    0: "served",
    -signal.SIGKILL: "killed",
    witness.OVERLAP: "overlaps",
    witness.WRONG_SET: "wrong sets",
    STARVED: "starved",
}


def job(folder, count, percent, seconds, way, priority):
    memory = None if percent == 100 else f"{percent}%"
    if way == "python":
        try:
            with claim_gpus(count, memory=memory, timeout=PATIENCE, priority=priority):
                return witness.occupy(folder, count, percent, seconds)
        except GpuBusyError:
            return STARVED
    request = [f"-g{count}", f"--timeout={PATIENCE}", *([f"--memory={memory}"] * bool(memory))]
    # Other accounts may be unable to read this Python.
    python = sys.executable if os.geteuid() == os.stat(folder).st_uid else "/usr/bin/python3"
    work = list(map(str, [python, "-S", f"{folder}/witness.py", folder, count, percent, seconds]))
    if way == "last release":
        os.environ["PYTHONPATH"] = f"{folder}/release"
        os.execv(python, [python, "-Pm", "gpuselect", "run", *request, "--", *work])
    if way == "submit":
        # Its job goes on if this process is killed, and its supervisor is among the victims too.
        os.environ["GPUSELECT_JOBS_DIR"] = f"{folder}/jobs-{os.geteuid()}"
        os.dup2(2, 1)
        command(["submit", "--wait", *request, "--", *work])
        return 0
    if way == "preemptible":
        return command(["run", f"-g{count}", "--preemptible", "--", *work[:-2], "0", "0.3"])
    return command(["run", *request, "--time=1m", "--", *work])


def start(folder, dice, accounts, last_release, supervised):
    way = "command" if dice.random() < 0.2 else "python"
    way = dice.choice(["submit", "submit", "preemptible"]) if dice.random() < supervised else way
    way = "last release" if dice.random() < last_release else way
    arguments = (*dice.choice(REQUESTS), dice.uniform(0, 0.01), way, int(dice.random() < 0.1))
    # The first account submits about as much as all the others together.
    account = FIRST_ACCOUNT + max(0, dice.randrange(-accounts, accounts)) if accounts else None
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        if account and way != "last release":
            become_user(account)
        status = job(folder, *arguments)
    except BaseException:
        traceback.print_exc(file=sys.stdout)
        sys.stdout.flush()
    finally:
        os._exit(status)


def helpers_of_submitted_jobs(folder):
    """Their dispatchers and supervisors."""
    named = (pid for pid in all_pids() if program_name(pid) in (DISPATCHER_NAME, SUPERVISOR_NAME))
    own = (
        pid for pid in named if environment(pid).get("GPUSELECT_JOBS_DIR", "").startswith(folder)
    )
    return list(filter(None, map(find, own)))


def submitted_outcomes(folder):
    """How the submitted jobs ended, by their journals, and how many pauses history has."""
    tally = Counter()
    for journal in glob.glob(f"{folder}/jobs-*/*/*/journal.jsonl"):
        (job,) = Submission(os.path.dirname(journal)).jobs.values()
        if job.has_ended() and (job.exit_status or job.attempts > 1 or job.state != "done"):
            tally[OUTCOMES.get(job.exit_status or 1, "crashed")] += 1
        tally["submitted"] += 1
    with Folder(f"{folder}/claims/described") as claims:
        tally["pauses"] = sum(len(claim.pauses) for claim in logs.read_history(claims).claims)
    return tally


def stress(folder, claims, kills, at_once, seed, accounts, last_release, supervised):
    dice, tally, running, longest = random.Random(seed), Counter(), {}, 0.0
    while running or tally["served"] < claims:
        unfinished = tally["served"] < claims or tally["killed"] < kills
        while unfinished and len(running) < at_once:
            running[start(folder, dice, accounts, last_release, supervised)] = time.monotonic()
        if tally["killed"] < kills and dice.random() < 1.2 * kills / claims:
            # The oldest jobs are the holders, and the newest are in the middle of their first look.
            jobs = list(running)
            os.kill(dice.choice([*jobs[:3], *jobs[-2:], dice.choice(jobs)]), signal.SIGKILL)
            if supervised and (victims := helpers_of_submitted_jobs(folder)):
                tally["helpers killed"] += send_signal(dice.choice(victims), signal.SIGKILL)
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
    parser.add_argument("--accounts", type=int, default=0, help="how many users; needs root")
    parser.add_argument("--last-release", type=float, default=0, help="the part that use 0.3")
    parser.add_argument(
        "--supervised", type=float, default=0, help="the part that are submitted or preemptible"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shutil.copy(witness.__file__, folder)
        if options.last_release:
            releases.extract(releases.LAST_RELEASE, f"{folder}/release")
        if options.accounts:
            load_everything()
            os.chmod(folder, 0o777)
            os.umask(0)
        os.environ |= {"GPUSELECT_DIR": f"{folder}/claims", "GPUSELECT_MACHINE": "dgx-a100"}
        claim_everything = claim_gpus(8, timeout=PATIENCE)
        with claim_everything:
            pass
        tally, longest = stress(folder, **vars(options))
        with claim_everything:
            files = len(os.listdir(f"{folder}/claims/described"))
        tally += submitted_outcomes(folder)
    print(json.dumps({**tally, "longest job, s": round(longest, 2), "files at the end": files}))
    return not tally.keys() <= {"served", "killed", "helpers killed", "submitted", "pauses"}


if __name__ == "__main__":
    sys.exit(main())
