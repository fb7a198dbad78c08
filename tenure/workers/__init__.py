"""Agent code in other processes: the pool of workers, and both ends of `turn/port.py`."""
