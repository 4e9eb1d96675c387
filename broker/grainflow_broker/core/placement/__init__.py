"""Decides which jobs may use a device now."""
