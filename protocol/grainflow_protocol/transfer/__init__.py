"""Links that pass the broker by: between a client and a worker, and between the ranks of a gang."""
