"""The gpuselect command."""
