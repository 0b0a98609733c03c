"""Launches: the mpirun wrapper and its reports, and claims through mpi4py."""
