"""Actors, supervisors and their tree, with OTP's meaning for each word. Knows nothing of agents."""
