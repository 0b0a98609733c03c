"""What is there: the GPUs, as each back end reports them. `backend.py` is the way in."""
