"""`crash_at_every_call`: runs an agent many times, and checks that no crash or replay shows.

`series` plans the runs, and `run` makes one, with a `tracer` on the agent's code and a `responder`
for its questions. `comparison` holds each run's `history` against that of a clean run.
"""
