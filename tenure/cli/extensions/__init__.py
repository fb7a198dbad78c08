"""The commands that install, allow and call extensions."""
