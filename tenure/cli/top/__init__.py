"""`tenure top`, the live view of a host in a terminal."""
