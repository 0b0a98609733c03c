from collections import Counter
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuselect._base.errors import NoSuchGpuError, UsageError
from gpuselect._devices.described import load_description
from gpuselect._scheduling.rank_map import demand, parse_layout, rank_mask, seat_ranks


def seats_on(name, ranks, *, total=None, divide_cpus=False, **layout):
    """`ranks` is their number, or the CPUs that each is bound to."""
    machine, layout = load_description(name), parse_layout(**layout)
    cpus = [None] * ranks if isinstance(ranks, int) else [c and frozenset(c) for c in ranks]
    count, among, crowd = demand(layout, len(cpus), total, machine.gpus)
    seats = seat_ranks(layout, among[:count], machine.topology, cpus, divide_cpus)
    assert max(Counter(uuid for seat in seats for uuid in seat.gpus).values()) == crowd
    indices = {gpu.uuid: str(gpu.index) for gpu in machine.gpus}
    return [seat._replace(gpus=tuple(map(indices.get, seat.gpus))) for seat in seats]


def map_on(*arguments, **options):
    return " ".join(",".join(seat.gpus) for seat in seats_on(*arguments, **options))


@pytest.mark.parametrize(
    ("ranks", "layout", "expected"),
    [
        (3, {}, "0 1 2"),
        (8, {}, "0 0 1 1 2 2 3 3"),
        (6, {}, "0 0 1 2 2 3"),
        (4, {"total": 2}, "0 0 1 1"),
        (2, {"total": 4}, "0 1"),
        (5, {"ranks_per_gpu": 2}, "0 0 1 1 2"),
        (2, {"ranks_per_gpu": 4}, "0 0"),
        (2, {"gpus_per_rank": 2}, "0,1 2,3"),
        (4, {"gpus_per_rank": 2}, "0,1 0,1 2,3 2,3"),
        (4, {"map": "3,2,1,0"}, "3 2 1 0"),
        (2, {"map": [3, 2, 1, 0]}, "3 2"),
        (3, {"map": "1,1,0"}, "1 1 0"),
        (2, {"map": "3,0,1-2", "gpus_per_rank": 2}, "3,0 1,2"),
        (4, {"map": "2,0", "ranks_per_gpu": 2}, "2 2 0 0"),
        (2, {"map": "GPU-c082,8ddf"}, "3 1"),
    ],
)
def test_layouts(ranks, layout, expected):
    assert map_on("pcie-server", ranks, **layout) == expected


@pytest.mark.parametrize(
    ("layout", "error", "words"),
    [
        ({"map": "0"}, UsageError, "names 1 GPU, but 2 are needed"),
        ({"map": "0,9"}, NoSuchGpuError, "GPU 9 of the map is not eligible"),
        ({"map": "0,0,1,2", "gpus_per_rank": 2}, UsageError, "the same GPU twice"),
        ({"total": 1, "ranks_per_gpu": 1}, UsageError, "1 GPU cannot hold this layout"),
        ({"total": 1, "gpus_per_rank": 2}, UsageError, "1 GPU cannot hold this layout"),
        ({"mask": "all"}, UsageError, "use own, first, job"),
        ({"gpus_per_rank": 0}, UsageError, "GPUs per rank cannot be 0"),
        ({"ranks_per_gpu": 1.5}, UsageError, "ranks per GPU cannot be 1.5"),
    ],
)
def test_layouts_that_are_refused(layout, error, words):
    with pytest.raises(error, match=words):
        seats_on("pcie-server", 2, **layout)


def test_a_map_names_mig_slices_and_not_their_card():
    slices = load_description("mig-a100").gpus
    assert demand(parse_layout(map="0:2,0:1"), 2, None, slices).among == list(slices[1:3])
    with pytest.raises(UsageError, match="could be any of 0:0, 0:1"):
        demand(parse_layout(map="0,0"), 2, None, slices)


@given(st.integers(1, 40), st.integers(1, 8))
def test_ranks_share_only_when_they_must_and_then_evenly(ranks, per_rank):
    seats = seats_on("dgx-a100", ranks, gpus_per_rank=per_rank)
    uses = Counter(gpu for seat in seats for gpu in seat.gpus)
    assert {len(set(seat.gpus)) for seat in seats} == {per_rank}
    assert len(uses) == min(ranks, 8 // per_rank) * per_rank
    assert max(uses.values()) - min(uses.values()) <= 1


def test_each_ranks_pair_on_a_dgx_1_has_a_double_link():
    machine = load_description("dgx-1")
    pairs = [map(int, seat.gpus) for seat in seats_on("dgx-1", 4, gpus_per_rank=2)]
    assert [machine.topology.nvlinks(machine.gpus[a], machine.gpus[b]) for a, b in pairs] == [2] * 4


def test_the_three_masks():
    seats = seats_on("pcie-server", 4, map="2,0,0,3")
    assert [rank_mask(seats, 3, mask) for mask in ("own", "first", "job")] == [
        ("3",),
        ("3", "2", "0"),
        ("2", "0", "3"),
    ]


@pytest.mark.parametrize("order", list(permutations(range(4)))[::5])
def test_ranks_get_the_gpu_beside_their_cpus_where_the_numbering_is_reversed(order):
    ranks = [range(8 * domain, 8 * domain + 2) for domain in order]
    assert map_on("polaris", ranks).split() == [str(3 - domain) for domain in order]


@pytest.mark.parametrize(
    ("ranks", "layout", "expected"),
    [
        ([[0], [32], [1], [33]], {}, "0 2 1 3"),
        ([[0], [32], [1], [33]], {"map": "3,2,1,0"}, "3 2 1 0"),
        ([None, [31, 32], [0], [1]], {}, "2 3 0 1"),
        ([[32], [33], [34], [35]], {}, "2 3 0 1"),
        ([[100], [101]], {}, "0 1"),
        ([[32], [0]], {"gpus_per_rank": 2}, "2,3 0,1"),
        ([[0], [32]] * 4, {}, "0 2 0 2 1 3 1 3"),
    ],
)
def test_bound_ranks_on_two_sockets(ranks, layout, expected):
    assert map_on("pcie-server", ranks, **layout) == expected


def test_cpus_are_divided_among_the_ranks_that_could_use_the_same_ones():
    def parts(ranks):
        return [seat[1:] for seat in seats_on("pcie-server", ranks, divide_cpus=True)]

    assert parts(3) == [(0, 2), (1, 2), (0, 1)]
    assert parts([[0], [1]]) == [(0, 1), (0, 1)]
