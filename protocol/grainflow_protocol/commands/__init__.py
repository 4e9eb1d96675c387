"""`gf.command`: a shell command as a job's function."""
