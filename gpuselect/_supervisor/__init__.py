"""One process for a job, which samples it, holds it to its limits, pauses it and ends it."""
