"""The variables that tell a submitted job which one it is."""

from gpuselect._sweeps.job import Job

JOB_VARIABLE = "GPUSELECT_JOB"
# In a job that needs no GPU, the masks that its submitter had.
HIDDEN_MASKS_VARIABLE = "GPUSELECT_HIDDEN_MASKS"
JOB_VARIABLES = (JOB_VARIABLE, "GPUSELECT_SWEEP", "GPUSELECT_JOB_INDEX", "GPUSELECT_ATTEMPT")


def job_variables(submission_id: str, job: Job) -> dict[str, str]:
    """For the attempt that is about to start."""
    values = (job.id, submission_id, job.index, job.attempts + 1)
    return dict(zip(JOB_VARIABLES, map(str, values), strict=True))
