"""Which network card a rank gets, and the variables through which its MPI learns of it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpuselect._devices.gpu import Gpu, Machine

# Any of these shows that the user or the site has chosen the cards already.
_CHOSEN_BY = (
    "UCX_NET_DEVICES",
    "MV2_IBA_HCA",
    "MVP_IBA_HCA",
    "MPICH_OFI_NIC_POLICY",
    "MPICH_OFI_NIC_MAPPING",
    "OMPI_MCA_opal_common_ofi_accelerator_rank",
)
# MVAPICH's own transport does not go through UCX. Each version marks its ranks with this prefix.
_MVAPICH = ("MV2", "MVP")


def choose_nics(machine: Machine, ranks: Sequence[Sequence[Gpu]], rank: int) -> tuple[str, ...]:
    """The card nearest each GPU of one rank. `ranks` has the GPUs of every rank on the node.

    Among cards that are equally near, a GPU gets the one that the launch uses least. Further ties
    go by the GPU's place on the machine, so that separate jobs do not all use the first card.
    """
    nearest = {gpu.uuid: machine.topology.nics(gpu) for gpu in machine.gpus}
    uuids = list(nearest)
    uses = [(at, gpu.uuid) for at, gpus in enumerate(ranks) for gpu in gpus if nearest[gpu.uuid]]
    load: Counter[str] = Counter()
    chosen = {}
    # GPUs with the fewest cards to choose from go first.
    for at, uuid in sorted(uses, key=lambda use: len(nearest[use[1]])):
        cards = nearest[uuid]
        start = sum(nearest[each] == cards for each in uuids[: uuids.index(uuid)]) % len(cards)
        chosen[at, uuid] = card = min(cards[start:] + cards[:start], key=lambda card: load[card])
        load[card] += 1
    return tuple(dict.fromkeys(chosen[use] for use in uses if use[0] == rank))


def users_choice(environment: Mapping[str, str]) -> str | None:
    """The name of a variable that already says which cards to use."""
    return next((name for name in _CHOSEN_BY if name in environment), None)


def nic_variables(
    nics: Sequence[str], environment: Mapping[str, str], place: int = 0
) -> dict[str, str]:
    """The variables that name these cards to MPI. `place` is the first's among its equals.

    NCCL's are never set. It finds the nearest cards itself, and fails if its ranks are given
    different ones.
    """
    if nics[0].startswith("cxi"):
        # Over Slingshot a card cannot be named for one rank, so MPI is asked for the nearest.
        if "OMPI_COMM_WORLD_RANK" in environment:
            # Open MPI takes this as the card's place among those that are equally near.
            return {"OMPI_MCA_opal_common_ofi_accelerator_rank": str(place)}
        return {"MPICH_OFI_NIC_POLICY": "GPU"}
    variables = {"UCX_NET_DEVICES": ",".join(nics)}
    for prefix in _MVAPICH:
        if f"{prefix}_COMM_WORLD_RANK" in environment:
            variables[f"{prefix}_IBA_HCA"] = card_names(nics, ":")
    return variables


def card_names(nics: Sequence[str], separator: str = ",") -> str:
    """The cards without their ports."""
    return separator.join(dict.fromkeys(nic.partition(":")[0] for nic in nics))
