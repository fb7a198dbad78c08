"""The commands that verify, back up, export and prune stored data."""
