"""What every other package builds on. Nothing here knows of GPUs or of the claims folder."""
