"""Extensions: installing tool packages, deciding who may call them, and running their commands.

`install` puts releases on disk, `broker` authorizes each call, `run` supervises its process, and
`dispatcher` joins the three inside a turn. Shell and MCP calls are turns too (`callers`).
"""

from tenure import extras
from tenure.kernel.errors import UnsupportedCapability

POLICY = "policy.toml"
AGENT = "tenure.tools"
"""The built-in agent whose turns are calls from the shell and over MCP."""


def require_extra() -> None:
    with extras.importing("extensions", "Extensions need", UnsupportedCapability):
        extras.require_modules("jsonschema", "oras", "dulwich")
