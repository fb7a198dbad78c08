"""The commands that start a host or give access to one."""
