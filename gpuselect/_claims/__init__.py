"""Who holds what: the claims folder, admission and the queue."""
