"""The `gpuselect` command."""

import gc
import sys


def main() -> int:
    # Imports make many objects and no garbage, so collecting during them only delays the job.
    gc.set_threshold(50_000)
    from gpuselect._cli.main import main as run_command

    return run_command()


if __name__ == "__main__":
    sys.exit(main())
