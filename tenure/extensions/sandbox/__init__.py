"""The sandbox of an extension's processes.

The host decides what one may reach (`permissions`, `layout`, `sandboxes`) and explains its refusals
(`hints`). The reaper builds it from that description (`confinement`, with the remaining modules),
and has only the standard library to do so.
"""
