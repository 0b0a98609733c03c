"""Commands and shells that hold a claim: becoming the job, and the hook."""
