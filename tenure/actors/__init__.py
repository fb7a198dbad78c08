"""The running system: session actors, the journal writer, timers, recovery, and turns' scopes.

Actors, and the plain objects that they share, are touched only on the scheduler. Agent code and
callers live on event loops, and `bridge` carries replies back to them.
"""
