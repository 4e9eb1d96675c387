"""Brings the client's files to grains, and takes their outputs back."""
