"""Python values and exceptions on their way into the log and back. Nothing is pickled."""
