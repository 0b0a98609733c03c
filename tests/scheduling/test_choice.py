import functools
from itertools import combinations

import pytest

from gpuselect._base.records import Preferences
from gpuselect._devices.described import bundled_names, load_description
from gpuselect._devices.gpu import Capability, Gpu
from gpuselect._scheduling.choice import Candidate, best_first, choose
from tests.support import GIB, MIB


class Unread:
    """A topology that must not be needed."""


class Flat:
    def nvlinks(self, a, b):
        return 0

    def pcie_distance(self, a, b):
        return 5


def candidate(index, room=40 * GIB, busy=False, capability=(8, 0), load=0):
    readings = {"compute_capability": capability and Capability(*capability), "utilization": load}
    return Candidate(Gpu(index=index, uuid=f"GPU-{index}", name="X", **readings), room, busy)


def order(*candidates, policy="memory"):
    return [gpu.index for gpu in best_first(candidates, Preferences(policy), Flat())]


def test_each_step_of_the_memory_policy_outranks_the_next():
    assert order(candidate(0, 70 * GIB, busy=True), candidate(1)) == [1, 0]
    assert order(candidate(0, capability=(9, 0)), candidate(1, 41 * GIB)) == [1, 0]
    assert order(candidate(0, 40 * GIB + 300 * MIB), candidate(1, capability=(9, 0), load=9)) == [
        1,
        0,
    ]
    assert order(candidate(0, load=9), candidate(1), candidate(2)) == [1, 2, 0]


@pytest.mark.parametrize("policy", ["memory", "capability", "pack"])
@pytest.mark.parametrize("unknown", ["room", "capability", "load"])
def test_an_unknown_reading_ranks_last(policy, unknown):
    assert order(candidate(0, **{unknown: None}), candidate(1), policy=policy) == [1, 0]


def test_topology_is_not_read_where_it_cannot_matter():
    three = [candidate(0), candidate(1, busy=True), candidate(2, 50 * GIB)]
    assert [len(choose(three, count, "memory", Unread())) for count in (1, 2, 3)] == [1, 2, 3]


def take(name, counts, busy=()):
    machine = load_description(name)
    free, taken = [gpu for gpu in machine.gpus if gpu.index not in busy], []
    for count in counts:
        chosen = choose(
            [Candidate(gpu, gpu.memory_free) for gpu in free], count, "memory", machine.topology
        )
        free = [gpu for gpu in free if gpu not in chosen]
        taken.append([gpu.index for gpu in chosen])
    return taken


def test_four_pairs_on_a_dgx_1_all_get_a_double_link():
    double = [[0, 3], [0, 4], [1, 2], [1, 5], [2, 3], [4, 7], [5, 6], [6, 7]]
    assert all(pair in double for pair in take("dgx-1", [2] * 4))


def test_a_bridge_then_a_socket():
    assert take("pcie-server", [2]) == [[0, 1]]
    assert take("pcie-server", [2], busy=[0]) == [[2, 3]]


def test_singles_break_the_linked_pair_last():
    assert take("pcie-server", [1] * 4) == [[2], [3], [0], [1]]


def test_a_set_prefers_one_model():
    assert take("workstation", [2]) == [[1, 2]]


def exhaustive(free, count, topology):
    """The documented order, written out over every set, for GPUs that are equal but for links."""
    links = {pair: topology.nvlinks(*pair) for pair in combinations(free, 2)}

    @functools.cache
    def pairing(left):
        pairs = (
            (pair, tuple(gpu for gpu in left if gpu not in pair)) for pair in combinations(left, 2)
        )
        return max((links[pair] + pairing(rest) for pair, rest in pairs), default=0)

    def score(gpus):
        pairs = list(combinations(gpus, 2))
        return (
            sum(links[pair] for pair in pairs),
            -len({gpu.name for gpu in gpus}),
            -sum(topology.pcie_distance(*pair) for pair in pairs),
            pairing(tuple(gpu for gpu in free if gpu not in gpus)),
        )

    return list(max(combinations(free, count), key=score))


class Small(Gpu):
    """Hashes quickly, which the exhaustive search needs."""

    def __hash__(self):
        return hash(self.uuid)

    def __eq__(self, other):
        return self is other


def gpus_of(machine):
    return [Small(index=gpu.index, uuid=gpu.uuid, name=gpu.name) for gpu in machine.gpus]


@pytest.mark.parametrize("name", bundled_names())
def test_the_choice_equals_exhaustive_search_for_every_size_and_busy_pattern(name):
    machine = load_description(name)
    gpus = gpus_of(machine)
    for size in range(1, len(gpus) + 1):
        for free in combinations(gpus, size):
            for count in range(1, size + 1):
                chosen = choose([Candidate(gpu) for gpu in free], count, "memory", machine.topology)
                assert chosen == exhaustive(free, count, machine.topology)


def test_a_machine_too_large_to_search_still_gets_a_linked_set():
    class Islands(Flat):
        def nvlinks(self, a, b):
            return 4 * (a.index % 8 == b.index % 8)

    chosen = choose([candidate(index) for index in range(64)], 8, "memory", Islands())
    assert [gpu.index for gpu in chosen] == list(range(0, 64, 8))
