"""The link to the broker, the lock around it, and the threads that serve it."""
