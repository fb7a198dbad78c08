"""The official client against `tenure mcp`, and MCP servers as extensions."""

import asyncio
import json
import subprocess
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

import tenure
from tenure.cli.options import open_runtime
from tenure.extensions.files import read_json
from tenure.extensions.install.installer import Installer
from tenure.extensions.manifest import MANIFEST
from tenure.host.endpoint import find_endpoint
from tests.extensions.agents import Bench, bench_at
from tests.extensions.servers.support import add_notes
from tests.extensions.support import (
    TENURE,
    cli,
    current,
    edit,
    environment,
    is_alive,
    lines,
    outer_pid,
    printed,
    running,
    set_policy,
)
from tests.support.waiting import eventually


@asynccontextmanager
async def http_server(home):
    command = [*TENURE, "mcp", "--listen", "127.0.0.1:0"]
    with running(command, env=environment(home), stderr=subprocess.DEVNULL) as server:
        yield await eventually(lambda: read_json(home / "mcp.json"))
        server.terminate()
        assert await asyncio.to_thread(server.wait) == 0


@asynccontextmanager
async def over_http(url, token, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), cache=None, **options) as client,
    ):
        yield client


@asynccontextmanager
async def connected(home, transport, **options):
    if transport == "http":
        async with http_server(home) as endpoint, over_http(**endpoint, **options) as client:
            yield client
    else:
        server = StdioServerParameters(
            command=TENURE[0], args=[*TENURE[1:], "mcp"], env=environment(home)
        )
        async with Client(server, cache=None, **options) as client:
            yield client


async def names(client):
    return {tool.title: tool.name for tool in (await client.list_tools()).tools}


async def outcomes(home, session):
    async with open_runtime(home) as runtime:
        return await Bench(runtime).outcomes(session)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_official_client_lists_calls_and_cancels(home, kit, log, transport, mode):
    set_policy(home, '[[deny]]\ncommand = "kit.write"')
    async with connected(home, transport, mode=mode) as client:
        tools = {tool.title: tool for tool in (await client.list_tools()).tools}
        assert "kit.write" not in tools and "kit.say" not in tools
        echo, read = tools["kit.echo"], tools["kit.read"]
        assert echo.input_schema["required"] == ["text"] and echo.annotations.read_only_hint

        slow = asyncio.create_task(client.call_tool(read.name, {"log": str(log), "how": "wait"}))
        pid = outer_pid(*await eventually(lambda: lines(log)), log.parent)
        result = await client.call_tool(echo.name, {"text": "hi"})
        assert result.structured_content == {"result": {"text": "hi", "times": 1, "loud": False}}
        assert "printed" not in str(result)
        wrong = await client.call_tool(echo.name, {"text": 5})
        assert wrong.is_error and "not of type 'string'" in wrong.content[0].text

        slow.cancel()
        await eventually(lambda: not is_alive(pid))

    assert await outcomes(home, "mcp:local") == ["cancelled"]
    assert len(lines(log)) == 1


async def test_a_call_names_one_definition_of_a_tool_and_a_stale_one_is_refused(home, kit, log):
    async with connected(home, "stdio") as client:
        old = (before := await names(client))["kit.read"]
        edit(kit / "main.py", "version 1", "version 2")
        edit(kit / MANIFEST, "[commands.read]\n", '[commands.read]\nhelp = "It differs."\n')
        Installer(home).update("kit")

        with pytest.raises(MCPError, match="list again"):
            await client.call_tool(old, {"log": str(log)})
        assert not lines(log)
        listed = await names(client)
        assert listed["kit.echo"] == before["kit.echo"]
        result = await client.call_tool(listed["kit.read"], {"log": str(log)})
        assert result.content[0].text == "done, version 2"

        program = await client.call_tool(listed["kit.sh"], {"args": ["-c", "echo 42"]})
        assert program.structured_content == {"result": {"exit_code": 0}}
        assert program.content[1].text == "stdout:\n42\n"


async def test_identity_comes_from_the_token_and_never_from_the_request(home, kit, log):
    set_policy(home, '[[allow]]\nsubject = "token:ci"\ncommand = "kit.echo"')
    token = json.loads(printed(home, "token", "create", "--name", "ci", "--json"))["token"]
    namesake = printed(home, "token", "create", "--name", "ci", "--tenant", "acme").strip()
    end_user = printed(home, "token", "create", "--name", "ci", "--session", "s").strip()
    async with http_server(home) as endpoint:
        url = endpoint["url"]
        async with over_http(**endpoint) as owner, over_http(url, token) as client:
            everything = await names(owner)
            assert list(await names(client)) == ["kit.echo"]
            assert not (await client.call_tool(everything["kit.echo"], {"text": ""})).is_error
            claim = {"subject": "local", "user": "local"}
            refused = await client.call_tool(everything["kit.write"], {"log": str(log)}, meta=claim)
            assert refused.structured_content["code"] == "PERMISSION_DENIED" and not lines(log)
        async with over_http(url, namesake) as client:
            assert await names(client) == {}
            refused = await client.call_tool(everything["kit.echo"], {"text": ""})
            assert "Nothing allows acme/token:ci" in refused.content[0].text

        async with httpx2.AsyncClient() as http:
            limited = {"Authorization": f"Bearer {end_user}"}
            assert (await http.post(url, json={}, headers=limited)).status_code == 403
            assert (await http.post(url, json={})).status_code == 401
            page = {"Authorization": f"Bearer {token}", "Origin": "https://page.test"}
            assert (await http.post(url, json={}, headers=page)).status_code == 403

    assert await outcomes(home, "mcp:token:ci") == ["succeeded", "rejected"]


async def test_a_caller_cannot_grant_its_own_consent(home, kit, log):
    set_policy(home, '[[allow]]\nsubject = "token:ci"\ncommand = "kit.write"\nconsent = 600')
    ci, boss = (printed(home, "token", "create", "--name", name).strip() for name in ("ci", "boss"))
    async with (
        bench_at(home, listen="127.0.0.1:0") as bench,
        http_server(home) as endpoint,
        over_http(endpoint["url"], ci) as client,
    ):
        write, url = (await names(client))["kit.write"], find_endpoint(home).url
        call = asyncio.create_task(client.call_tool(write, {"log": str(log)}))
        (asked,) = await eventually(bench.runtime.pending)
        async with tenure.connect(url, token=ci) as runtime:
            with pytest.raises(tenure.PermissionDenied, match="token:ci asked for this"):
                await runtime.session(asked.session_id).approve(asked.id)
        assert not lines(log)
        async with tenure.connect(url, token=boss) as runtime:
            await runtime.session(asked.session_id).approve(asked.id)
        assert not (await call).is_error and lines(log)


async def test_a_servers_hints_count_only_if_trusted_and_its_death_leaves_the_call_uncertain(
    home, log
):
    add_notes(home)
    dying = "notes.recall", {"text": "noted", "die": True}

    async with bench_at(home) as bench:
        result = await bench.start(*dying)
        (pending,) = await eventually(bench.runtime.pending)
        assert pending.name == "notes.recall" and lines(log) == ["noted"]
        result.cancel()

        Installer(home).install(current(home)["notes"].source, trust_hints=True)
        assert (await bench.call(*dying, session="t"))["outcome"] == "execution_failed"
        assert await bench.runtime.pending() == [pending]


def test_a_server_that_cannot_start_is_not_added(home):
    done = cli(home, "ext", "add-mcp", "broken", "--", "false", check=False)

    assert "exited with status 1" in done.stderr and not current(home).extensions
