"""The rules of a session, as pure functions: no I/O, clock or thread, and no library but msgspec.

A command goes to `decide.decide`, which records events in a `transaction.Transaction`. Each event
is folded into a `model.SessionState` by `evolve`, the same way that a replay does. Whoever holds
the transaction commits its events, and only then acts and replies.

`events` is the stored format. `states` has every move of a session, and `effect_states` every move
of an effect.
"""
