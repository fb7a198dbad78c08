"""One module for each backend, with either or both of these context managers.

`stores(request)` makes an empty database, and yields a function that opens a `Store` on it.
`blobs(request)` yields an empty `Blobs`.
"""
