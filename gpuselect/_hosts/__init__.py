"""Several machines as one. Each keeps its own queue, and ssh starts an agent on it."""
