"""The commands that check a host: `doctor`, `tree` and `chaos`."""
