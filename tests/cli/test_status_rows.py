"""How sweeps, pauses, time limits and idleness are shown, from records made up here."""

import io
import os
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from gpuselect._base import clock, proc
from gpuselect._base.config import load_settings
from gpuselect._base.records import (
    Activity,
    ClaimRecord,
    Command,
    PauseNote,
    RankId,
    Requirements,
    Sweep,
    TimeLimit,
    Waiter,
)
from gpuselect._claims.site import Site
from gpuselect._cli.metrics import exposition
from gpuselect._cli.overview import Holding, Queued, read_overview
from gpuselect._cli.status_json import status_document
from gpuselect._cli.status_text import Section, StatusText, lay_out
from gpuselect._cli.tables import Column, console
from tests.cli.test_metrics import parse, values
from tests.support import GIB


@pytest.fixture
def empty(one_gpu):
    return read_overview(Site.of(load_settings()))


def holding(number, **fields):
    holder = Command(proc.this_process())
    record = ClaimRecord(
        f"{number:08x}", os.geteuid(), holder, ("GPU-1",), started=number, **fields
    )
    return Holding(record, None, {"GPU-1": 0}, False)


def shown(overview):
    return "\n".join(StatusText(overview, console(io.StringIO())).lines())


def metric(overview, name):
    return list(values(parse(exposition(overview, {}).decode()), name, by="id").values())


def test_a_sweep_is_one_row_with_its_counts(empty):
    jobs = [holding(n, sweep=Sweep("s", 200 - n), label="lr", budgets=(GIB,)) for n in range(8)]
    jobs[3] = jobs[3]._replace(is_paused=True)
    jobs[4] = jobs[4]._replace(used={"GPU-1": 2 * GIB})
    inner = holding(9, outer=(jobs[0].record.id,), label="inner")
    waiter = Waiter("00000008", 0, 1, None, Requirements(1, ("GPU-1",)), sweep=Sweep("s", 150))
    overview = empty._replace(
        holdings=[*jobs, inner], queue=[Queued(waiter, None, 1, [], None, "busy")]
    )
    (row,) = (line for line in shown(overview).splitlines() if line.endswith(("lr", "inner")))
    assert row.split()[:3:2] == ["s", "sweep"]
    assert row.endswith("[7 running, 1 paused, 150 queued] [1 over budget] lr")
    assert "150 waiting" in shown(overview) and metric(overview, "waiting_requests") == [150]
    assert len(status_document(overview)["claims"]) == 9
    assert "up to 192 queued" in shown(overview._replace(queue=[]))


def test_a_launchs_ranks_stand_together_in_order(empty):
    ranks = [RankId("a", 10), RankId("b", 0), RankId("a", 2), None, RankId("a", 0)]
    holdings = [holding(number, rank=rank) for number, rank in enumerate(ranks)]
    rows = re.findall(r"^0+(\d) .*whole *(.*)", shown(empty._replace(holdings=holdings)), re.M)
    assert rows == [
        ("4", "[rank 0]"),
        ("2", "[rank 2]"),
        ("0", "[rank 10]"),
        ("1", "[rank 0]"),
        ("3", ""),
    ]


def test_a_paused_claim_and_one_that_cannot_be(empty):
    paused = holding(1, pause=PauseNote(step="paused", host_memory=12 * GIB))
    refused = holding(2, preemptible=True, pause=PauseNote(refusal="it uses managed memory"))
    willing = holding(3, preemptible=True, pause=PauseNote(preemptible=True))
    overview = empty._replace(holdings=[paused._replace(is_paused=True), refused, willing])
    assert "[paused, 12.0 in host memory]" in shown(overview)
    assert "00000002 cannot be paused: it uses managed memory" in shown(overview)
    keys = ("state", "host_memory", "preemptible")
    assert [[claim[key] for key in keys] for claim in status_document(overview)["claims"]] == [
        ["paused", 12 * GIB, False],
        ["running", None, False],
        ["running", None, True],
    ]
    assert metric(overview, "claim_paused") == [1, 0, 0]
    assert metric(overview, "claim_host_memory_bytes") == [12 * GIB]


def test_an_overdue_claim_that_has_long_been_idle(empty):
    late = holding(1, time_limit=TimeLimit(clock.now().plus(-7210), is_enforced=False))
    late = late._replace(
        seconds_overdue=7210, idle=True, activity=Activity(idle_since=time.time() - 3 * 86400)
    )
    overview = empty._replace(holdings=[late, holding(2)])
    assert "[overdue 2h00m] [idle 3d00h]" in shown(overview)
    assert metric(overview, "claim_overdue") == [1, 0]
    assert metric(overview, "claim_idle_seconds") == pytest.approx([3 * 86400, 0], abs=60)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(3, 24))
def test_any_terminal_shows_the_last_section_and_counts_what_it_hides(sizes, height):
    sections = [
        Section(f"of {at}", None, [Column("H")], [[f"row {at}"]] * size)
        for at, size in enumerate(sizes)
    ]
    lines = lay_out(Console(file=io.StringIO()), sections, height)
    assert len(lines) <= height and f"row {len(sizes) - 1}" in lines
    for at, size in enumerate(sizes):
        count = lines.count(f"row {at}")
        assert count in (0, size) or f"and {size - count} more of {at}" in lines
