"""Standard output and error on their way from a grain to `run/output.py`."""
