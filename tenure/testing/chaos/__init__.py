"""`tenure chaos`: runs real host processes under load and faults, then checks the invariants.

A `ChaosHarness` starts `target` processes and signals them. Each target runs a host, its callers,
and the faults that must come from inside. All write their notes to one `FileRecorder`.
"""
