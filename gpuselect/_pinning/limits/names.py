"""The names under which frameworks take a memory limit from the environment."""

# PyTorch before 2.10 ignores the limit in the first variable, but fails on it in the second.
# Where the second exists, even empty, PyTorch reads nothing else. Its builds for AMD's GPUs treat
# the third like the second, if that is not set.
TORCH_CONF = "PYTORCH_ALLOC_CONF"
TORCH_CUDA_CONF = "PYTORCH_CUDA_ALLOC_CONF"
TORCH_HIP_CONF = "PYTORCH_HIP_ALLOC_CONF"
TORCH_OPTION = "per_process_memory_fraction"
# JAX fails if both have a value. Every version reads the first, and scripts mostly set that one.
JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
JAX_NEW_FRACTION = "XLA_CLIENT_MEM_FRACTION"
CUPY_LIMIT = "CUPY_GPU_MEMORY_LIMIT"

# TensorFlow reads no limit from the environment, and by itself takes the whole GPU as it starts.
TENSORFLOW_GROWTH = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
