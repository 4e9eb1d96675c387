"""Clusters from ssh names. Each host runs an agent, which a relay process on this machine starts and talks to."""
