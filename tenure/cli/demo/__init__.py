"""`tenure demo`, and the shop that it runs."""
