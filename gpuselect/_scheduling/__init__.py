"""Who gets which GPU. These functions are pure: no I/O, no clock and no environment."""
