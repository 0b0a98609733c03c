"""A folder for the PYTHONPATH of a job with a budget. Put no other module here."""
