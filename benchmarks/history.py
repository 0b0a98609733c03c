"""Reading a long history."""

import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.timing import Rows
from gpuselect._store.history import PastClaim, encode_line

_CLAIMS = 100_000


def _write_log(path: Path) -> None:
    chance, year_ago = random.Random(0), time.time() - 365 * 86400
    with path.open("wb") as log:
        for number in range(_CLAIMS):
            start, gpus = year_ago + 300 * number, (f"GPU-{number % 8:036}",)
            times = (start - 3, start, start + chance.uniform(1, 2000))
            claim = PastClaim(
                f"{number:08x}", 0, "run", gpus, f"lr={number}", None, None, *times, 1
            )
            log.write(encode_line(claim))


def long_history() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        _write_log(Path(folder, f"history-{os.geteuid()}.jsonl"))
        environment = os.environ | {"GPUSELECT_DIR": folder}
        for flags in ([], ["--csv"], ["--last=all"]):
            began = time.perf_counter()
            command = ["gpuselect", "history", *flags]
            with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise subprocess.CalledProcessError(status, command)
            figure = f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss // 1024} MB"
            yield f"history of {_CLAIMS:,} claims", " ".join(["gpuselect", *flags]), figure
