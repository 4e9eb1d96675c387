"""Detached runs, as the commands see them: `submit`, `logs`, `fetch`, and the runs of `status` and `cancel`."""
