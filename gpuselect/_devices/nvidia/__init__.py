"""NVIDIA's GPUs: NVML reads them, and CUDA_VISIBLE_DEVICES fences a process."""
