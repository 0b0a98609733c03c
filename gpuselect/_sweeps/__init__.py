"""Submitted jobs: their private store, and the dispatcher that runs them while any are queued."""
