"""The `cuda` back end, which is the only part of a worker that imports CuPy. Start at `backend.py`."""
