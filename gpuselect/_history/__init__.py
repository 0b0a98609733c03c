"""Reading past claims, and adding up their GPU time."""
