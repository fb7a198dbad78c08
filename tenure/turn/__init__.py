"""All that runs beside agent code. It reaches the host only through `port`.

A replay takes the path of the first run because both are handed their results in one order, one at
a time, with the agent's tasks left to go quiet in between. To read it from the top:

    turn        what the agent is given, with a module for each kind of call: steps, effects, waits
    calls       the life of one call: claim an id, pass the gate, wait for the result
    identity    which record a call is, by its name, its data and its task; lookalikes, for repeats
    delivery    what the agent is handed next, from `order`; `activity` says when it only waits
    replay      the calls that wait for a replay to catch up, and the way on if code has changed
    timers      asyncio's and anyio's timeouts, as results in that order
    attempt     one run of the agent function, from its start to its fence; `scope` cancels it
    jobs        the threads of sync functions; `pools`, for those asked of asyncio and anyio
    internals   the one module that leans on asyncio's internals
"""
