"""Makes a worker's process look like the running job's script, and keeps one client's changes from the next."""
