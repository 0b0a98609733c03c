"""What `gpuselect mpirun` adds to a launch, and how that grows with the ranks."""

from benchmarks.last_release import beside
from benchmarks.timing import Rows, median_times, milliseconds

_MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def added_to_a_launch() -> Rows:
    """If the cost grows no faster than the ranks, the figure for each rank does not rise."""
    for ranks in (16, 32, 64, 128):
        # With `true` as the job, Open MPI 5.0.11 itself often hangs at 64 ranks.
        job = [*_MPIRUN, "-n", str(ranks), "sleep", "0.2"]
        times = median_times({"plain": job, **beside(*job)}, 7 if ranks < 64 else 3)
        plain = times.pop("plain")
        yield f"mpirun, {ranks} ranks", "mpirun", milliseconds(plain)
        for tool, seconds in times.items():
            added = seconds - plain
            figure = f"+{milliseconds(added)}, {milliseconds(added / ranks)} for each rank"
            yield f"mpirun, {ranks} ranks", tool, figure
