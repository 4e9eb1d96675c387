"""Detached runs on a host: scripts that clients have submitted, with their logs and files."""
