"""What makes a replayed turn take the same path as its first run."""
