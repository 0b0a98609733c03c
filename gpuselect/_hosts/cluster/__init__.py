"""`GpuCluster`: Dask workers that wait in each host's queue, and take turns with its users."""
