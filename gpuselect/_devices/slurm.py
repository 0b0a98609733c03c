"""How Slurm shows, in the mask, that it gave a job no GPU."""

from collections.abc import Mapping


def no_gpu_remedy(mask: str | None, environment: Mapping[str, str]) -> str | None:
    """The remedy if Slurm set this mask. Unsetting it would only lead to other jobs' GPUs."""
    if mask == "NoDevFiles" or (mask == "" and "SLURM_JOB_ID" in environment):
        return "Slurm gave this job no GPU, so ask it for one, as with --gres=gpu:1"
    return None
