"""Private MPS servers: starting one for a group of claims, and ending its clients safely."""
