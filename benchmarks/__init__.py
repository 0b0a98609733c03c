"""gpuselect beside nvisel, gpu-gate and gpurun. docs/benchmarks.md gives the method."""
