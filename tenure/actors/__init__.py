"""The actors of one host, and the state that outlives them.

A restart resets all that an actor owns. What must survive one is in a plain object that the actor
is given: the `Registry`, `Journal`, `TurnLimiter`, `TurnHost`, `Ingress` and `Hub`. Unless a method
says otherwise, both kinds are used only on the scheduler. `tenure.host.system` assembles them.
"""
