"""Builds the environments that clients ask for, and runs workers in them."""
