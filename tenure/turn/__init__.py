"""A turn: the agent's code, the calls that it records, and their replay."""
