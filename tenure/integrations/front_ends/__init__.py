"""What the web front ends share: one mapping from a session's turns to a stream of messages.

`thread` folds a session's log into entries, `reply` works out what a client lacks of one, and `run`
applies a request and follows its turn. `ag_ui` and `ai_sdk` only read and write their own formats.
"""
