"""Jobs and ranks: launchers, becoming a command, and per-rank reports."""
