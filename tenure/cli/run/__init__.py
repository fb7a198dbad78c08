"""`tenure run`, which talks to an agent from a terminal (`chat`) or a pipe (`pipe`)."""
