"""Pick the best GPUs, claim them with file locks, and pin work to them."""

__version__ = "0.1.0"
