"""Machines that exist only as a JSON file, for trying gpuselect without their GPUs."""
