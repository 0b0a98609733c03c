"""The pytest plugin. `launchers/pytest_gpuselect.py` turns it on."""
