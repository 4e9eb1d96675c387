"""What each job still lacks: counts, ranges and bytes. No I/O, no clock and no user code."""
