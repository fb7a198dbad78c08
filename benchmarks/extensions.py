"""What Tenure adds to running an extension's command, and how help scales."""

import json
import socket
import subprocess
import sys
from pathlib import Path
from statistics import median

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.gauges import p95, timed
from tenure.extensions import author
from tenure.extensions.broker.grants import Review
from tenure.extensions.install import scaffold
from tenure.extensions.install.installer import Installer
from tenure.extensions.manifest import MANIFEST
from tenure.extensions.profile import ExtensionProfile
from tenure.extensions.sandbox.permissions import SandboxGrant
from tenure.extensions.tools import installed_tools
from tenure.host.grants import opened_grants
from tenure.host.settings import Settings

HOME = Path("home")
CALLS = 40
MCP_CALLS = 200
SERVER = """
from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

server = MCPServer("hello")

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def greet(name: str) -> str:
    return f"Hello, {name}!"

server.run()
"""


def install(name: str, kind: str = "read") -> None:
    scaffold.create(folder := Path(name))
    manifest = (folder / MANIFEST).read_text()
    (folder / MANIFEST).write_text(manifest.replace('kind = "read"', f'kind = "{kind}"'))
    Installer(HOME).install(f"./{name}")


def allow(name: str, *, sandbox: bool = True) -> None:
    profile = ExtensionProfile(HOME / "extensions")
    terms = {tool.name: tool.command.terms for tool in installed_tools(profile)}
    with opened_grants(Settings(home=HOME), "benchmark") as grants:
        review = Review(None, terms, SandboxGrant(is_off=not sandbox))
        grants.allow(name, ["run"], [], None, review)


def run_bare() -> None:
    """The same program, interpreter and flags, with its input waiting and nothing recorded."""
    start = {"command": "greet", "input": {"name": "Ada"}, "settings": {}, "action_id": None}
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(json.dumps(start).encode() + b"\n")
        subprocess.run(
            [sys.executable, "-I", "-S", author.__file__, "hello/main.py"],
            env={author.CHANNEL_VARIABLE: str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            check=True,
        )
        assert b"Hello, Ada!" in ours.recv(4096)


async def warm_call(kind: str, sandbox: bool = False) -> Figures:
    """Calls and bare runs alternate, so that each difference is taken under one load."""
    install("hello", kind)
    allow("hello", sandbox=sandbox)
    calls: list[float] = []
    bare: list[float] = []

    async def agent(turn: tenure.Turn) -> None:
        with timed(calls):
            assert await turn.tool("hello.greet", {"name": "Ada"}) == "Hello, Ada!"

    async with tenure.open(agent, home=HOME) as runtime:
        session = runtime.session("caller")
        for _ in range(CALLS + 1):
            result = await session.result((await session.send("")).input_id)
            assert result.outcome == "succeeded", result.error
            with timed(bare):
                run_bare()
    added = [call - own for call, own in zip(calls[1:], bare[1:], strict=True)]
    return {
        "added p95 ms": p95(added),
        "added median ms": median(added),
        "program's own ms": median(bare[1:]),
    }


async def warm_mcp_call(trust_hints: bool) -> Figures:
    """Calls alternate with those of the official client to a second process of the same server."""
    from mcp import Client, StdioServerParameters

    Path("server.py").write_text(SERVER)
    run = [sys.executable, str(Path("server.py").absolute())]
    add = [sys.executable, "-m", "tenure", "ext", "add-mcp", "hello", "--home", str(HOME)]
    hints = ["--trust-hints"] if trust_hints else []
    subprocess.run([*add, *hints, "--", *run], check=True, capture_output=True)
    allow("hello")
    calls: list[float] = []
    direct: list[float] = []

    async def agent(turn: tenure.Turn) -> None:
        with timed(calls):
            assert await turn.tool("hello.greet", {"name": "Ada"}) == {"result": "Hello, Ada!"}

    async with (
        tenure.open(agent, home=HOME) as runtime,
        Client(StdioServerParameters(command=run[0], args=run[1:]), mode="legacy") as client,
    ):
        session = runtime.session("caller")
        for _ in range(MCP_CALLS + 1):
            result = await session.result((await session.send("")).input_id)
            assert result.outcome == "succeeded", result.error
            with timed(direct):
                assert not (await client.call_tool("greet", {"name": "Ada"})).is_error
    added = [call - own for call, own in zip(calls[1:], direct[1:], strict=True)]
    return {
        "added p95 ms": p95(added),
        "added median ms": median(added),
        "direct call ms": median(direct[1:]),
        "first call ms": calls[0],
    }


def help_with(extensions: int) -> Figures:
    for number in range(extensions):
        install(f"tool{number}")
    figures = {}
    for metric, words in [("one command's ms", ["tool0", "greet"]), ("listing ms", [])]:
        timings: list[float] = []
        for _ in range(3):
            with timed(timings):
                command = [sys.executable, "-m", "tenure", "x", "--home", HOME, *words, "--help"]
                subprocess.run(command, check=True, capture_output=True)
        figures[metric] = min(timings)
    return figures


BENCHMARKS = [
    Benchmark(
        "tool-call",
        "What a warm turn.tool adds to the program's own run time, with no sandbox",
        [Case("an effect", warm_call, kind="effect"), Case("a read", warm_call, kind="read")],
        [Target("added p95 ms", at_most=30)],
    ),
    Benchmark(
        "sandboxed-call",
        "What a warm turn.tool adds to the program's own run time, with its sandbox",
        [Case("an effect", warm_call, kind="effect", sandbox=True)],
        [Target("added p95 ms", at_most=100)],
    ),
    Benchmark(
        "mcp-call",
        "What a warm turn.tool adds to a direct call of a running MCP server",
        [
            Case("an effect", warm_mcp_call, trust_hints=False),
            Case("a read", warm_mcp_call, trust_hints=True),
        ],
        [Target("added p95 ms", at_most=15)],
    ),
    Benchmark(
        "tool-help",
        "tenure x --help, as a whole process",
        [Case("200 extensions", help_with, extensions=200), Case("one", help_with, extensions=1)],
        [
            Target("one command's ms", at_most=1.15, relative=True),
            Target("listing ms", at_most=1.15, relative=True),
        ],
    ),
]
