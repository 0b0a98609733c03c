"""What is there: the GPUs, as NVML, CUDA, OpenCL or a description tell of them."""
