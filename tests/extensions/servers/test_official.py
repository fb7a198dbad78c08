"""The official time, git, filesystem and everything servers."""

import asyncio
import os
import subprocess
import sys

from mcp import Client, StdioServerParameters

from tests.extensions.agents import bench_at
from tests.extensions.servers.support import add_server, mcp_client
from tests.extensions.support import cli, ext
from tests.support import npm
from tests.support.servers import program

TIME, GIT = "mcp-server-time==2026.10.19", "mcp-server-git==2026.10.19"
NPM_VERSION = "2026.8.31"


def from_node(name):
    """The folder of an official server, and the command that runs it."""
    folder = npm.installed(f"@modelcontextprotocol/server-{name}@{NPM_VERSION}")
    folder = folder.resolve()
    script = folder / f"node_modules/@modelcontextprotocol/server-{name}/dist/index.js"
    return folder, [str(program("node")), str(script)]


def from_pypi(package):
    """A Python environment that has the package."""

    def install(folder):
        uv, env = [sys.executable, "-m", "uv", "--quiet"], dict(os.environ)
        if index := env.get("PIP_INDEX_URL"):
            env.setdefault("UV_DEFAULT_INDEX", index)
        subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, folder], check=True)
        add = "pip", "install", "--compile-bytecode", "-p", folder, package
        subprocess.run([*uv, *add], env=env, check=True)

    return npm.made_once(package, lambda folder: install(folder.resolve())).resolve()


async def test_the_time_server_is_added_with_its_own_environment(home):
    add = "ext", "add-mcp", "time", "--package", TIME, "--trust-hints"
    await asyncio.to_thread(cli, home, *add, "--", "mcp-server-time")
    noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}

    async with bench_at(home) as bench:
        assert (await bench.call("time.convert_time", noon))["code"] == "PERMISSION_DENIED"
        ext(home, "allow", "time")
        assert "T21:00:00+09:00" in str(await bench.call("time.convert_time", noon))
        error = await bench.call("time.convert_time", noon | {"time": "teatime"})
        assert error["outcome"] == "command_failed"


async def test_the_filesystem_server_writes_what_the_git_server_commits(
    home, tmp_path, monkeypatch
):
    git = program("git")
    monkeypatch.setenv("PATH", f"{git.parent}{os.pathsep}{os.environ['PATH']}")
    subprocess.run([git, "init", "-q", tmp_path], check=True)
    (tmp_path / "tenure.toml").write_text("# settings")
    for words in "add tenure.toml", "-c user.name=Ada -c user.email=a@example.com commit -qm first":
        subprocess.run([git, *words.split()], cwd=tmp_path, check=True)
    packages, run = from_node("filesystem")
    await add_server(home, "files", [*run, str(tmp_path)], read=[packages])
    environment = from_pypi(GIT)
    await add_server(home, "git", [f"{environment}/bin/mcp-server-git"], read=[environment])
    repository = {"repo_path": str(tmp_path)}

    async with bench_at(home) as bench:
        await bench.call("files.write_file", {"path": str(tmp_path / "a.txt"), "content": "one"})
        status = str(await bench.call("git.git_status", repository))
        assert "a.txt" in status and "tenure.toml" not in status
        assert await bench.call("git.git_diff_unstaged", repository) == "Unstaged changes:\n"
        await bench.call("git.git_add", repository | {"files": ["."]})
        await bench.call("git.git_commit", repository | {"message": "Add a file"})
        policy = {"path": str(home / "policy.toml"), "content": ""}
        assert (await bench.call("files.write_file", policy))["outcome"] == "command_failed"

    assert subprocess.check_output([git, "show", "HEAD:a.txt"], cwd=tmp_path) == b"one"
    assert subprocess.check_output([git, "show", "HEAD:tenure.toml"], cwd=tmp_path) == b"# settings"
    assert not (home / "policy.toml").exists()


async def test_the_everything_server_looks_the_same_through_tenure(home):
    packages, run = from_node("everything")
    await add_server(home, "all", run, read=[packages], warn=(warnings := []).append)
    calls = {
        "get-tiny-image": {},
        "get-structured-content": {"location": "Chicago"},
        "get-resource-links": {"count": 2},
        "get-annotated-message": {"messageType": "error", "includeImage": True},
        "get-sum": {"a": 1, "b": 2},
    }

    async with (
        Client(StdioServerParameters(command=run[0], args=run[1:]), mode="legacy") as direct,
        mcp_client(home) as client,
    ):
        served = {tool.title: tool for tool in (await client.list_tools()).tools}
        for own in (await direct.list_tools()).tools:
            if tool := served.get(f"all.{own.name}"):
                assert (tool.input_schema, tool.output_schema) == (
                    own.input_schema,
                    own.output_schema,
                )
            else:
                assert any(own.name in warning for warning in warnings)
        for name, arguments in calls.items():
            own = await direct.call_tool(name, arguments)
            result = await client.call_tool(served[f"all.{name}"].name, arguments)
            assert (result.content, result.structured_content) == (
                own.content,
                own.structured_content,
            )
        embedded = await client.call_tool(served["all.get-resource-reference"].name, {})
        assert "resource" in [block.type for block in embedded.content]
        toggle = served["all.toggle-simulated-logging"].name
        toggled = [(await client.call_tool(toggle, {})).content[0].text[:7] for _ in range(2)]
        assert toggled == ["Started", "Stopped"]
