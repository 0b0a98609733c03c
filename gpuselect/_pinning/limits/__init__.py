"""Making a claim's budget the limit of PyTorch, JAX and CuPy. None of them is imported here."""
