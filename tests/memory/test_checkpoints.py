import io
import logging
import re
from dataclasses import replace

import pytest

from gpuselect._base.errors import UsageError
from gpuselect._base.units import GIB
from gpuselect._memory import readings as checkpoints
from gpuselect._memory.readings import enable_memory_checkpoints, memory_checkpoint


@pytest.fixture(autouse=True)
def fresh_checkpoints(monkeypatch):
    monkeypatch.setenv("GPUSELECT_MACHINE", "dgx-a100")
    for name, value in {"_enabled": None, "_destination": None, "_last_used": {}}.items():
        monkeypatch.setattr(checkpoints, name, value)


def test_they_are_off_unless_enabled_or_forced(monkeypatch):
    log = io.StringIO()
    assert memory_checkpoint("off", to=log) is None
    assert memory_checkpoint("forced", force=True, to=log).gpu.index == 0
    monkeypatch.setenv("GPUSELECT_CHECKPOINTS", "1")
    memory_checkpoint("variable", to=log)
    enable_memory_checkpoints(False)
    memory_checkpoint("disabled", to=log)
    monkeypatch.setenv("GPUSELECT_CHECKPOINTS", "0")
    enable_memory_checkpoints(to=log)
    memory_checkpoint("enabled")
    labels = [line.split()[0] for line in log.getvalue().splitlines()]
    assert labels == ["forced", "variable", "enabled"]


def test_a_line_gives_the_place_the_rank_and_the_change(monkeypatch, capsys):
    for name in "RANK", "LOCAL_RANK":
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", "3")
    first = memory_checkpoint("start", force=True)
    readings = iter([replace(first, free=first.free - 2 * GIB), first])
    monkeypatch.setattr(checkpoints, "read_memory", lambda: next(readings))
    memory_checkpoint("loaded", force=True)
    memory_checkpoint("freed\n", force=True)
    start, loaded, freed = capsys.readouterr().err.splitlines()[-3:]
    place = r"\(test_checkpoints\.py:\d+, rank 3\)"
    assert re.fullmatch(rf"gpuselect: start {place} {re.escape(str(first))}", start)
    assert loaded.endswith("; change +2.0 GiB")
    assert freed.endswith("; change -2.0 GiB")


def test_a_logger_gets_the_callers_own_line(caplog):
    caplog.set_level(logging.INFO)
    memory_checkpoint("100%", force=True, to=logging.getLogger("job"))
    (record,) = caplog.records
    assert record.getMessage().startswith(f"100% ({record.filename}:{record.lineno}) GPU 0:")


def test_a_bad_destination_is_refused():
    with pytest.raises(UsageError, match="open text file"):
        enable_memory_checkpoints(to="memory.log")
    with pytest.raises(UsageError, match="to="):
        enable_memory_checkpoints(logging.getLogger())


def test_nothing_happens_without_a_gpu(driver, check):
    child = check(driver([]), "print(memory_checkpoint(force=True))", GPUSELECT_MACHINE="")
    assert (child.stdout, child.stderr) == ("None\n", "")
