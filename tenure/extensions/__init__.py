"""Tool packages: installing them, running their commands, and deciding who may do what.

`install` puts releases on disk, `broker` decides, `run` supervises a process, and `dispatcher`
strings the three together inside a turn. Shell and MCP calls are turns too (`callers`).
"""

from importlib.util import find_spec

from tenure.kernel.errors import UnsupportedCapability

POLICY = "policy.toml"
AGENT = "tenure.tools"
"""The built-in agent whose turns are calls from the shell and over MCP."""


def require_extra() -> None:
    if not all(map(find_spec, ("jsonschema", "psutil", "oras", "dulwich"))):
        raise UnsupportedCapability(
            "Extensions need packages that are not installed.",
            "In Tenure's folder, run: pip install '.[extensions]'",
        )
