"""Launches: which rank a process is, the mpirun wrapper and its reports, and mpi4py."""
