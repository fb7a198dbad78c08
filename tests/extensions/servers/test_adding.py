"""`add-mcp` and `update`, and what MCP clients then see."""

import asyncio
import json
from functools import partial
from pathlib import Path

import mcp_types as types
import pytest
from click.testing import CliRunner
from mcp.shared.subscriptions import ToolsListChanged

from tenure.cli.main import tenure as command_line
from tenure.extensions.callers import list_changes
from tenure.extensions.install import mcp_servers
from tenure.extensions.install.installer import Installer
from tenure.extensions.manifest import MANIFEST
from tenure.extensions.profile import ExtensionProfile
from tenure.kernel.errors import TenureError
from tests.extensions.agents import bench_at
from tests.extensions.conftest import Files
from tests.extensions.servers import notes
from tests.extensions.servers.support import PNG, add_notes, mcp_client, notes_command
from tests.extensions.support import cli, current, edit, ext, hello, serving
from tests.extensions.test_environments import write_wheel

OBJECT = {"type": "object"}
PAIR = {"type": "array", "items": [{"type": "number"}, {"type": "number"}]}
UNUSUAL = {
    "tuple": {"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"p": PAIR}},
    "undeclared-tuple": {"properties": {"p": PAIR}},
    "letters": {"properties": {"p": {"type": "string", "pattern": "^\\p{L}+$"}}},
    "nullable": {"properties": {"p": {"enum": ["a", None], "default": 5}}},
    "elsewhere": {"properties": {"p": {"$ref": "other.json"}}},
    "3d_render": {},
    "_" + "a" * 100: {},
    "files/read one": {},
}
BROKEN = [{"name": "schemaless"}, {"name": "typo", "inputSchema": OBJECT | {"required": 1}}]


async def test_one_command_adds_a_server_with_a_key_and_an_update_keeps_that(
    home, tmp_path, monkeypatch
):
    monkeypatch.setenv("MY_KEY", "hunter-two")
    given = "--env", "NOTES_MODE=a=b c", "--secret", "NOTES_KEY=env:MY_KEY", "--shared"
    run = notes_command(tmp_path, "--needs-key")
    await asyncio.to_thread(cli, home, "ext", "add-mcp", "notes", *given, "--", *run)
    more = [{"name": name, "inputSchema": OBJECT | schema} for name, schema in UNUSUAL.items()]
    (tmp_path / "more.json").write_text(json.dumps([*BROKEN, *more]))

    updated = await asyncio.to_thread(cli, home, "ext", "update", "notes")
    ext(home, "allow", "notes")

    assert "'schemaless' is left out" in updated.stderr and "'typo' is left out" in updated.stderr
    assert "hunter-two" not in (home / "extensions/servers/notes" / MANIFEST).read_text()
    async with mcp_client(home) as client:
        tools = (await client.list_tools()).tools[3:]
        assert [tool.input_schema for tool in tools] == [each["inputSchema"] for each in more]
        values = [[1, 2], [1, 2], "é", None, 1, 1, 1, 1]
        for tool, name, value in zip(tools, UNUSUAL, values, strict=True):
            seen = (await client.call_tool(tool.name, {"p": value})).structured_content
            assert (seen["tool"], seen["arguments"]) == (name, {"p": value})
        assert seen["env"] == {"NOTES_MODE": "a=b c", "NOTES_KEY": "[redacted]"}
        assert (await client.call_tool(tools[0].name, {"p": [1, "two"]})).is_error


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "either --url"),
        ("--url https://a.test -- program", "either --url"),
        ("--shared --per-call -- program", "not both"),
        ("--secret KEY=hunter-two -- program", "never the secret"),
        ("--secret hunter-two -- program", "NAME=REFERENCE"),
        ("--url http://a.test", "https://"),
        ("--url https://me:hunter-two@a.test", "in a header"),
        ("--url https://a.test --header X-Api-Key=hunter-two", "takes a reference"),
        ("--url https://a.test --env A=b", "no variables"),
    ],
)
def test_a_wrong_option_is_named_and_no_secret_is_quoted(home, words, said):
    words = ["ext", "add-mcp", "it", "--home", str(home), *words.split()]
    result = CliRunner().invoke(command_line, words)

    assert result.exit_code and said in result.output and "hunter" not in result.output
    assert not current(home).extensions


def test_a_publishers_release_cannot_name_the_operators_secrets(home, tmp_path):
    with (hello(tmp_path / "hello") / MANIFEST).open("a") as manifest:
        manifest.write('\n[server]\nsecrets.KEY = "env:BANK_KEY"\n')

    with pytest.raises(TenureError, match=r"\[server\] table"):
        Installer(home).install(str(tmp_path / "hello"))


async def test_a_result_is_whole_for_clients_and_for_a_turn_that_asks(home):
    add_notes(home)
    image = {"type": "image", "data": PNG, "mimeType": "image/png"}
    blocks = [
        {"type": "text", "text": "Here.", "annotations": {"audience": ["user"]}},
        image,
        {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "file:///a.pdf", "blob": "cGRm"}},
        {"type": "resource_link", "uri": "file:///b", "name": "b"},
    ]
    whole = {"content": blocks, "structuredContent": {"width": None}}
    async with mcp_client(home) as client:
        answer = (await client.list_tools()).tools[2].name
        result = await client.call_tool(answer, whole)
    assert result.content == types.CallToolResult.model_validate(whole).content
    assert result.structured_content == {"width": None}

    async with bench_at(home) as bench:
        assert await bench.call("notes.answer", whole, {"whole": True}) == whole
        assert await bench.call("notes.answer", whole) == {"width": None}
        assert await bench.call("notes.answer", {"content": [image]}) == [image]
        assert await bench.call("notes.answer", {"content": blocks[:1]}) == "Here."


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_only_a_changed_tool_gets_a_new_name_and_clients_are_told(home, mode, monkeypatch):
    monkeypatch.setattr(list_changes, "CHECK_SECONDS", 0.05)
    add_notes(home)
    messages = asyncio.Queue()
    changed = [*notes.TOOLS[:2], notes.TOOLS[2] | {"description": "It does more."}]

    async with mcp_client(home, mode=mode, message_handler=messages.put) as client:
        before = [tool.name for tool in (await client.list_tools()).tools]
        assert client.server_capabilities.tools.list_changed
        if mode == "legacy":
            mcp_servers.refresh(home, "notes", lambda name: changed, pytest.fail)
            assert isinstance(await messages.get(), types.ToolListChangedNotification)
        else:
            async with client.listen(tools_list_changed=True) as events:
                mcp_servers.refresh(home, "notes", lambda name: changed, pytest.fail)
                assert isinstance(await anext(aiter(events)), ToolsListChanged)
        after = [tool.name for tool in (await client.list_tools()).tools]

    assert after[:2] == before[:2] and after[2] != before[2]


def test_an_update_takes_a_newer_package_and_its_tools(home, tmp_path, monkeypatch):
    *_, script = notes_command(tmp_path)
    edit(Path(script), '"name": "answer"', '"name": __import__("greeting").WORD')
    write_wheel(wheels := tmp_path / "index" / "greeting", "1.0", "old")
    with serving(partial(Files, directory=wheels.parent)) as index:
        index.before = lambda request: None
        monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
        monkeypatch.setenv("UV_NO_CACHE", "1")
        added = cli(home, "ext", "add-mcp", "notes", "--package", "greeting", "python", script)
        write_wheel(wheels, "2.0", "new")
        cli(home, "ext", "update", "notes")

    manifest = ExtensionProfile(home / "extensions").manifest(current(home)["notes"].digest)
    assert "recall, old" in added.stdout and list(manifest.commands) == ["note", "recall", "new"]


def test_inputs_whose_names_differ_only_in_punctuation_each_have_an_option(home):
    add_notes(home, secrets={"NOTES_KEY": "env:KEY"})
    fields = {name: {"type": "string"} for name in ("a_b", "a-b", "c_d")}
    listed = [{"name": "note", "inputSchema": {"properties": fields}}]
    mcp_servers.refresh(home, "notes", lambda name: listed, pytest.fail)
    assert "the secret env:KEY, as NOTES_KEY" in ext(home, "allow", "notes")

    done = cli(home, "x", "notes", "note", "--a_b=1", "--a-b=2", "--c_d=3", env={"KEY": "k"})

    assert json.loads(done.stdout)["arguments"] == {"a_b": "1", "a-b": "2", "c_d": "3"}
    assert not done.stderr
