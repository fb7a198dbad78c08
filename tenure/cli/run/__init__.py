"""`tenure run` and `tenure chat`, which talk to an agent from a terminal or a pipe."""
