"""Accounting for memory: readings, checkpoints, the ledger and the pool."""
