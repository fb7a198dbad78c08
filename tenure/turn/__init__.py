"""All that runs beside agent code. It reaches the host only through `port`.

A replay takes the path of the first run because both are handed their results in one order, one at
a time, with the agent's tasks left to go quiet in between.

Each module imports only those listed after it:

    runner      the turns' end of the port: starts attempts, and drains them when the host stops
    hooks       shows an attempt its agent's tasks and timeouts; `pools` does so for its threads
    turn        what the agent is given
    calls/      `open_call` is the life of one call, with a module for each kind beside it
    attempt     one run of the agent function, from its start to its fence; `scope` cancels it
    replay/     `delivery` hands over results in `order`; `identity` matches calls to records;
                `replay` holds calls back until it has caught up; `timers` records timeouts
    activity    whether the attempt is at work or only waits; `emitter` streams its text
    frames      the tree of running functions, tasks and calls
    base        the flags of an attempt, with its `record` and its `channel` to the session
    environment what attempts share, such as the threads of `jobs`
    state/      `turn.state`
"""
