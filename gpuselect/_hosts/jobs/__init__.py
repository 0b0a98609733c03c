"""`submit --hosts`. The journal here says what is next, and each host's queue says when.

The host runs a job as one of its own submitted jobs, so the job outlives any connection.
"""
