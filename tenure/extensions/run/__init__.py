"""One call of one command: its environment, its process and its control channel."""
