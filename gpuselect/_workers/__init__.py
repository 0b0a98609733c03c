"""Workers of pools, and of other libraries, that each get a GPU."""
