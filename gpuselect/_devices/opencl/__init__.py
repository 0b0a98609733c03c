"""The devices of any OpenCL platform: pyopencl lists them, and PYOPENCL_CTX selects them."""
