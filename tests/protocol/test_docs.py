"""The docs' own lines, the published schema and the Node.js example, run for real."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from fastapi.testclient import TestClient

import tenure
from tenure.protocol import schema
from tests.protocol.hosts import ROOT, sidecar
from tests.support.servers import program
from tests.support.sessions import payloads, question
from tests.support.waiting import DEADLINE

PUBLISHED = json.loads((ROOT / "docs/reference/protocol.json").read_text())


@pytest.fixture(autouse=True)
def _as_in_a_checkout(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "*")


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S
    )


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_the_sidecar_guide_works_as_written(tmp_path):
    serve, commands, curl = blocks("how-to/hosting/run-a-sidecar.md", "sh")
    connect, sync = blocks("how-to/hosting/run-a-sidecar.md", "python")
    _, _, app, _, home = serve.split()
    async with sidecar(app, tmp_path / home), tenure.connect(home=home) as runtime:
        assert "Input " in run("sh", "-ec", commands)
        said = run("sh", "-ec", curl)
        assert '"status":"admitted","inputId":"m1"' in said
        assert re.findall("^id: (.*)", said, re.M)[0] == "2"
        assert run(sys.executable, "-c", connect) == "Looking up order 7. Refunded.\n"
        await question(runtime.session("customer-2"))
        run(sys.executable, "-c", sync)
        assert (await runtime.session("customer-2").result("m1")).output.endswith("No refund.")
    assert Path("refunds.txt").read_text() == "order 7\n"


def test_the_protocol_pages_stdio_example_works_as_written():
    said = run("sh", "-ec", *blocks("reference/protocol.md", "sh"))
    answers = [json.loads(line) for line in said.splitlines()]
    assert [(answer["id"], "result" in answer) for answer in answers] == [
        (n, True) for n in (1, 2, 3)
    ]


def test_the_mounting_guide_works_as_written():
    exec(*blocks("how-to/hosting/mount-in-your-app.md", "python"), names := {})
    with TestClient(names["app"]) as client:
        path, key = "/agents/api/v1/sessions/s/messages", {"Authorization": "Bearer ann's key"}
        assert client.post(path, json={"content": "hi"}).status_code == 401
        assert client.post(path, json={"content": "hi"}, headers=key).status_code == 202


def test_the_published_schema_and_its_page_are_current():
    assert schema.document() == PUBLISHED, "Run: python -m tenure.protocol.schema"
    page = (ROOT / "docs/reference/protocol.md").read_text()
    for method in PUBLISHED["methods"]:
        rows = re.findall(rf"^\| `{method['name']}` \| {method['x-role']}.*", page, re.M)
        assert len(rows) == 1, f"protocol.md needs one row for {method['name']}, with its role."
        (row,) = rows
        assert all(f"`{param['name']}" in row for param in method["params"] if "name" in param)
        assert ("staff" not in row.split("|")[2]) == method["x-end-users"], row


async def test_what_a_host_sends_fits_the_published_schema(served, world):
    def check(value, schema):
        jsonschema.validate(value, schema | {"components": PUBLISHED["components"]})

    async def call(name, **params):
        (method,) = (method for method in PUBLISHED["methods"] if method["name"] == name)
        check(result := await wire.call(name, **params), method["result"]["schema"])
        return result

    world.open_all()
    wire = await served.dial()
    await call("initialize", protocolVersion="1.1")
    await call("session.resume", sessionId="s")
    await call("session.sendMessage", sessionId="s", content=str(world.folder), agent="talk")
    await wire.hear("approval.requested")
    for name in "session.list", "pending.list", "supervision.tree":
        assert await call(name)
    for name in "session.attach", "session.events", "session.interrupt":
        assert await call(name, sessionId="s")
    declared = {note["name"]: note["params"] for note in PUBLISHED["x-notifications"]}
    assert {note["method"] for note in wire.heard} == declared.keys() - {"error"}
    for note in wire.heard:
        assert note["params"].keys() == {param["name"] for param in declared[note["method"]]}
        for param in declared[note["method"]]:
            check(note["params"][param["name"]], param["schema"])


async def test_the_node_client_sends_streams_approves_and_resumes_across_a_kill(
    home, world, short_folder
):
    socket = short_folder / "s"
    world.open("start")
    async with sidecar("tests.protocol.app:talk", home, socket=socket) as host:
        node = await asyncio.create_subprocess_exec(
            *(
                shutil.which("node") or program("node"),
                "examples/node-client.mjs",
                socket,
                "s",
                world.folder,
            ),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        try:
            said = await node.stdout.readuntil("One 😀 ".encode())
            await host.crash_and_restart()
            world.open("middle")
            await world.reached("end")
            await host.crash_and_restart()
            world.open("end")
            rest, remarks = await asyncio.wait_for(node.communicate(), DEADLINE)
        finally:
            if node.returncode is None:
                node.kill()
        assert (said + rest).decode() == "One 😀 two three.\n[succeeded]\n", remarks
        async with tenure.connect(home=home) as runtime:
            for once in "session.input.admitted", "approval.granted":
                assert len(await payloads(runtime.session("s"), once)) == 1
