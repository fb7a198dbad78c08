"""Files over HTTP, and past the size of a frame."""

import asyncio
import hashlib
from pathlib import Path
from random import Random

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import tenure
from tenure.adapters.files import FileBlobs
from tenure.api import uploads
from tenure.api.service import in_order
from tenure.kernel.events import SessionKey
from tenure.values.data import BYTES_MAX
from tests.protocol.hosts import configured_token, sidecar
from tests.support.sessions import output, output_of
from tests.support.waiting import DEADLINE

APP = "tests.protocol.test_files:agent"
HOUR = 3600


async def agent(turn):
    file = tenure.File.from_json(turn.inputs[0][-1])
    return await turn.step("digest", lambda file: hashlib.sha256(file.data).hexdigest(), file)


def stored(home):
    return [each for each in Path(home, "blobs").rglob("*") if each.is_file()]


@pytest.mark.parametrize("workers", [0, 1])
async def test_files_of_up_to_32_mib_get_through_a_sidecar(tmp_path, workers):
    largest, small = Random(1).randbytes(BYTES_MAX), Random(2).randbytes(1_500_000)
    async with (
        sidecar(APP, tmp_path / "home", workers=workers) as host,
        tenure.connect(home=host.home) as runtime,
        httpx.AsyncClient(base_url=f"{host.url}/api/v1/sessions/s", timeout=120) as http,
    ):
        http.headers["Authorization"], session = f"Bearer {host.token}", runtime.session("s")
        content = ["Read", tenure.File(small, "application/pdf")]
        assert await output_of(session, content) == hashlib.sha256(small).hexdigest()
        assert (await session.history())[0].inputs == [content]

        assert (await http.post("/files", content=largest + b"!")).status_code == 413
        part = (await http.post("/files?name=a.pdf", content=largest)).json()
        assert (part["media_type"], part["name"]) == ("application/pdf", "a.pdf")
        twice = await http.post("/messages", json={"content": [part, part]})
        assert twice.status_code == 400 and "together" in twice.text
        receipt = (await http.post("/messages", json={"content": ["Read", part]})).json()
        assert await output(session, receipt["inputId"]) == hashlib.sha256(largest).hexdigest()
        assert (await http.get("/files/turn-2-0")).content == largest
        await session.delete()
        assert not stored(host.home)


async def test_a_file_downloads_with_its_sessions_rights_and_never_as_a_page(tmp_path):
    (own, entry), (other, other_entry) = (
        configured_token(session="s"),
        configured_token(session="t"),
    )
    async with (
        sidecar(APP, tmp_path / "home", tokens=f"{entry},{other_entry}") as host,
        httpx.AsyncClient(base_url=f"{host.url}/api/v1/sessions/s", timeout=DEADLINE) as http,
    ):
        http.headers["Authorization"] = f"Bearer {own}"
        for sent, served in [
            ("image/png", "image/png"),
            ("text/html; charset=utf-8", "application/octet-stream"),
            ("image/svg+xml", "application/octet-stream"),
            ("text/javascript", "application/octet-stream"),
        ]:
            how = {"params": {"name": 'é "a";/b'}, "headers": {"Content-Type": sent}}
            id = (await http.post("/files", content=b"<script>", **how)).json()["id"]
            got = await http.get(f"/files/{id}")
            assert (got.content, got.headers["content-type"]) == (b"<script>", served)
            name = "attachment; filename*=UTF-8''%C3%A9%20%22a%22%3B%2Fb"
            assert got.headers["content-disposition"] == name
            assert "sandbox" in got.headers["content-security-policy"]
        form = await http.post("/files", files={"file": b"x"})
        assert form.status_code == 400 and "as the body" in form.text
        for token, status in [(other, 403), ("wrong", 401)]:
            http.headers["Authorization"] = f"Bearer {token}"
            assert (await http.get(f"/files/{id}")).status_code == status
            assert (await http.post("/files", content=b"x")).status_code == status


def test_uploads_expire_after_a_day_and_are_limited_until_then(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOADS_MAX", 2)
    blobs, key, file = FileBlobs(tmp_path / "blobs"), SessionKey("t", "s"), tenure.File(b"x", "a/b")

    first, second = (uploads.add(blobs, key, file, hours * HOUR) for hours in (0.5, 12))
    with pytest.raises(tenure.RateLimited):
        uploads.add(blobs, key, file, 24 * HOUR)
    assert uploads.get(blobs, key, first, 24 * HOUR) == file
    with pytest.raises(tenure.NotFound, match="24 hours"):
        uploads.get(blobs, key, first, 24.5 * HOUR)
    uploads.discard_expired(blobs, 25 * HOUR)
    assert len(stored(tmp_path)) == 2 and uploads.get(blobs, key, second, 25 * HOUR) == file
    uploads.discard_expired(blobs, 37 * HOUR)
    assert not stored(tmp_path)


async def test_a_deleted_tenants_uploads_go_even_if_they_have_no_session(tmp_path):
    async with tenure.open(agent, home=tmp_path) as runtime:
        file = tenure.File(b"x", "a/b")
        kept = await runtime.session("s").upload(file)
        await runtime.tenant("gone").session("s").upload(file)
        await runtime.delete_tenant("gone")
        assert (
            len(stored(tmp_path)) == 2 and await runtime.session("s").download(kept["id"]) == file
        )


async def test_an_admitted_input_is_a_duplicate_after_its_upload_has_expired(tmp_path, monkeypatch):
    async with tenure.open(agent, home=tmp_path) as runtime:
        session = runtime.session("s")
        part, other = [await session.upload(tenure.File(data, "a/b")) for data in (b"x", b"yz")]
        await output_of(session, ["Read", part], input_id="m")
        monkeypatch.setattr(uploads, "_is_expired", lambda *_: True)
        assert (await session.send(["Read", part], input_id="m")).duplicate
        assert (await session.send(["Burn", part], input_id="m")).code == "CONFLICT"
        for file, id in (other, "m"), (part, "new"):
            with pytest.raises(tenure.NotFound, match="24 hours"):
                await session.send(["Read", file], input_id=id)


async def test_a_command_that_is_cancelled_lets_no_later_one_overtake():
    held, order, uploaded = {}, [], asyncio.Event()

    async def command(name, prepare):
        await in_order(held, "s", prepare())
        order.append(name)

    first, second, third = [
        asyncio.create_task(command(name, prepare))
        for name, prepare in enumerate([uploaded.wait, *[lambda: asyncio.sleep(0)] * 2])
    ]
    await asyncio.sleep(0)
    second.cancel()
    await asyncio.wait([third], timeout=0.05)
    uploaded.set()
    await asyncio.gather(first, third)
    assert (order, held) == ([0, 2], {})


async def test_files_go_up_and_down_through_mounted_routes(tmp_path):
    async def authorize(request):
        return tenure.Grant(role="client", name="ann")

    async with tenure.open(agent, home=tmp_path) as runtime:
        app = Starlette(routes=[Mount("/agents", tenure.routes(runtime, authorize=authorize))])
        url, data = "http://localhost/agents/api/v1/sessions/s", Random(1).randbytes(3_000_000)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=url) as http:
            part = (await http.post("/files?name=a.pdf", content=data)).json()
            receipt = (await http.post("/messages", json={"content": ["Read", part]})).json()
            seen = await output(runtime.session("s"), receipt["inputId"])
            assert seen == hashlib.sha256(data).hexdigest()
            assert (await http.get("/files/turn-1-0")).content == data
