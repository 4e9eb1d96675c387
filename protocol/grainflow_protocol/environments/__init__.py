"""The Python and packages that a client asks its workers to have."""
