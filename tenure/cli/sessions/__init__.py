"""The commands that inspect and control sessions."""
