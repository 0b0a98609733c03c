"""The claims and listings that Python programs call."""
