"""The rule for each command, grouped by subject."""
