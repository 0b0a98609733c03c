"""The process that ends a Python program which harms another claim. That program starts it."""

import json
import os

from gpuselect._claims.job_processes import SUPERVISOR_NAME
from gpuselect._detaching import take_name
from gpuselect._processes import Process
from gpuselect._store.format import decode_claim
from gpuselect._supervisor.ending import CANCEL_GRACE, end_jobs, with_outsiders


def main(arguments: list[str]) -> None:
    """It is given the whole record, since the block may end before this process has started."""
    take_name(SUPERVISOR_NAME)
    claim_id, record, processes = arguments
    if claim := decode_claim(record.encode(), claim_id, os.geteuid()):
        end_jobs(
            with_outsiders(claim, list(map(Process._make, json.loads(processes)))), CANCEL_GRACE
        )
