"""The SDK's features that need a local MCP server or a sandbox."""

from tempfile import TemporaryDirectory

from agents import Agent, RunConfig
from agents.mcp import MCPServer
from agents.run_config import SandboxRunConfig
from agents.sandbox import SandboxAgent
from agents.sandbox.capabilities import Filesystem, Memory, Shell
from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient
from agents.sandbox.snapshot import LocalSnapshotSpec, NoopSnapshotSpec
from mcp import types
from openai.types.responses import ResponseCustomToolCall

from tests.integrations.differential import Case
from tests.integrations.with_openai_agents.scripted import Scripted, both, call, echo
from tests.integrations.with_openai_agents.tool_cases import paying

PATCH = "*** Begin Patch\n*** Add File: notes\n+patched\n*** End Patch"


class Files(MCPServer):
    """Its one tool says that it is read-only. `read(path)` gives a text, or raises."""

    name = "files"
    connect = cleanup = list_prompts = get_prompt = None

    def __init__(self, read, **options):
        super().__init__(**options)
        self._read = read

    async def list_tools(self, run_context=None, agent=None):
        hints = types.ToolAnnotations(read_only_hint=True)
        return [types.Tool(name="read", input_schema={"type": "object"}, annotations=hints)]

    async def call_tool(self, tool_name, arguments, meta=None):
        try:
            text, is_error = self._read(arguments["path"]), False
        except FileNotFoundError as error:
            text, is_error = f"No {error}.", True
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


def reading(world):
    def read(path):
        world.ran("read", path)
        if path == "missing":
            raise FileNotFoundError(path)
        return f"in {path}"

    return read


def mcp_server(world):
    model = Scripted(world, [call("read", "1", path="a"), call("read", path="missing")], echo)
    server = Files(reading(world), require_approval="always")
    return both(world, Agent("a", model=model, mcp_servers=[server]))


def sandbox_config(snapshot):
    return RunConfig(sandbox=SandboxRunConfig(client=UnixLocalSandboxClient(), snapshot=snapshot))


def sandbox_agent(world):
    """It adds to a file, waits for an approval, and then reads the file."""

    class Quiet(Scripted):
        def _next(self, system_instructions, input, *args, **request):
            last = str(input[-1].get("output", "")).split("Output:")[-1].strip()
            return super()._next(None, [{"output": last}], *args, **request)

    patch = ResponseCustomToolCall(
        type="custom_tool_call", call_id="0", name="apply_patch", input=PATCH
    )
    add, read = (
        call("exec_command", cmd, cmd=cmd, login=False)
        for cmd in ("echo more >> notes", "cat notes")
    )
    return SandboxAgent(
        "a",
        model=Quiet(world, patch, add, call("pay", usd=1), read, echo),
        tools=[paying(world, needs_approval=True)],
        capabilities=[Filesystem(), Shell()],
    )


def sandbox(world):
    world.folder = TemporaryDirectory()
    config = sandbox_config(LocalSnapshotSpec(base_path=world.folder.name))
    return both(world, sandbox_agent(world), run_config=config)


def sandbox_memory(world):
    return both(world, SandboxAgent("a", capabilities=[Filesystem(), Shell(), Memory()]))


def no_snapshot(world):
    return both(world, sandbox_agent(world), run_config=sandbox_config(NoopSnapshotSpec()))


CASES = [
    Case("Local MCP servers", mcp_server),
    Case("`SandboxAgent`", sandbox, expect=["patchedmore"]),
    Case("A sandbox's `Memory`", sandbox_memory, refused="Memory"),
    Case("A sandbox's `NoopSnapshot`", no_snapshot, refused="NoopSnapshot"),
]
