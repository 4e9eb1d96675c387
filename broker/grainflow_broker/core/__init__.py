"""The scheduler. It does no I/O and reads no clock, so the simulator runs it unchanged.

Each layer imports only those after it: `scheduler`, `status`, `control`, `placement` and `balance`, `state`.
A field is written only in the file that defines it.
"""
