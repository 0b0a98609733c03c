"""What every other package builds on. Nothing here reads a GPU or the claims folder."""
