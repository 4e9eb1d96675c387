"""Acts on messages and decisions: changes the state through its owners, and sends."""
