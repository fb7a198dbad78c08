"""The rules of a session, as pure functions: no I/O, clock, thread or third-party library.

A command goes to `decide.decide`, which records facts in a `change.Change`. Each fact is an event
that `evolve.apply` folds into a `model.SessionState`, the same way that a replay does. Whoever
holds the change commits its events, and only then acts and replies.
"""
