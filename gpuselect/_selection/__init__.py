"""What is best. Pure functions: no I/O, no clock, no environment."""
