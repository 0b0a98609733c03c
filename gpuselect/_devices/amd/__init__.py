"""AMD's GPUs: the kernel's files describe them, and ROCm's variables fence a process."""
