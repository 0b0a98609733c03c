"""Pausing a job, so that its GPUs can serve someone else, and resuming it with no work lost."""
