"""The claims folder: locks, records, liveness, wake-ups and history. File I/O, and no policy."""
