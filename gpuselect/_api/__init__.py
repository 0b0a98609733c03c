"""The claims, pools and listings that Python programs call."""
