"""What a script has set in its own process, as the client reads it and a worker sets it for the grains."""
