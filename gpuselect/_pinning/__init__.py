"""Making a claim stick: the mask, the current device, CPU affinity and memory limits."""
