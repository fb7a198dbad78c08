"""Tool packages: installing them, running their commands, and deciding who may do what.

`install` puts releases on disk, `broker` decides, `run` supervises a process, and `dispatcher`
strings the three together inside a turn. Shell and MCP calls are turns too (`callers`).
"""

from tenure import extras
from tenure.kernel.errors import UnsupportedCapability

POLICY = "policy.toml"
AGENT = "tenure.tools"
"""The built-in agent whose turns are calls from the shell and over MCP."""


def require_extra() -> None:
    with extras.importing("extensions", "Extensions need", UnsupportedCapability):
        extras.look_for("jsonschema", "psutil", "oras", "dulwich")
