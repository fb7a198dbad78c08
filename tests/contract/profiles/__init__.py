"""One module for each way of running Tenure. The contract suite runs on every one of them.

A profile is an async context manager, `runtime(request, folder, **settings)`. It yields a
`Runtime` that serves `tests.contract.agents:AGENTS` with those settings, and keeps its files in
`folder`. `request` can give it any sync fixture of session scope.
"""
