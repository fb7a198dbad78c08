"""What a request reads of a chat's log, and the order in which it gets it."""

import asyncio
import json
from contextlib import aclosing
from pathlib import Path

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

import tenure
from tenure.api import uploads
from tenure.api.session import Session
from tenure.host.settings import Settings
from tenure.host.storage import maintenance
from tenure.integrations import ag_ui, ai_sdk
from tenure.integrations.front_ends import recent
from tenure.journal import loading
from tenure.journal.reading import Reader
from tests.integrations.front_ends.chat_app import support
from tests.support.fixtures import world as world


class Chat:
    def __init__(self, runtime):
        def served_by(front_end):
            async def chat(request):
                return await front_end.respond(request, runtime, user="ann")

            return chat

        routes = [
            Route(path, served_by(front_end), methods=["GET", "POST"])
            for path, front_end in [("/sdk", ai_sdk), ("/sdk/{id}", ai_sdk), ("/ag", ag_ui)]
        ]
        transport = httpx.ASGITransport(Starlette(routes=routes))
        self.http = httpx.AsyncClient(transport=transport, base_url="http://localhost")
        self.runtime, self.session = runtime, runtime.session("ann:t")

    async def sdk(self, id, text, *parts, trigger="submit-message"):
        message = {"id": id, "role": "user", "parts": [{"type": "text", "text": text}, *parts]}
        body = {"id": "t", "messages": [message], "trigger": trigger}
        return (await self.http.post("/sdk", json=body)).text

    async def ag(self, id, text):
        messages = [{"id": id, "role": "user", "content": text}]
        body = {"threadId": "t", "runId": id, "messages": messages}
        return (await self.http.post("/ag", json=body)).text

    async def loaded(self):
        messages = (await self.http.get("/sdk/t")).json()
        return [part["text"] for each in messages for part in each["parts"] if "text" in part]


@pytest.fixture
async def chat(world):
    async with tenure.open(support, home="home") as runtime:
        yield Chat(runtime)


@pytest.mark.parametrize("front_end", [Chat.sdk, Chat.ag])
async def test_a_message_reads_nothing_from_the_middle_of_the_log(front_end, chat, monkeypatch):
    read, events = set(), Reader.events

    def counted(*arguments):
        page = events(*arguments)
        read.update(event.seq for event in page)
        return page

    monkeypatch.setattr(loading, "PAGE", 32)
    monkeypatch.setattr(Reader, "events", counted)
    counts = []
    for number in range(30):
        read.clear()
        assert f"You said: n{number}" in await front_end(chat, str(number), f"n{number}")
        counts.append(len(read))
    assert max(counts) < 64 < (await chat.session.snapshot()).last_seq


async def test_what_was_deleted_or_pruned_is_not_shown(chat):
    await chat.sdk("1", "old")
    assert await chat.loaded() == ["old", "You said: old"]
    await chat.session.delete()
    await chat.session.result((await chat.session.send("new", input_id="1")).input_id)
    assert await chat.loaded() == ["new", "You said: new"]
    settings = Settings(home=Path("home"))
    await asyncio.to_thread(maintenance.prune, settings, 0, False, lambda *_: None)
    assert await chat.loaded() == []
    await chat.sdk("2", "last")
    assert await chat.loaded() == ["last", "You said: last"]
    await chat.session.delete()
    assert await chat.loaded() == []


async def test_a_kept_thread_is_what_the_log_gives_at_every_step(chat, monkeypatch):
    for id, text in ["1", "book"], ["2", "Ada"], ["1", "enquire"], ["3", "Bo"], ["4", "refund"]:
        await chat.sdk(id, text)
        anew = Chat(tenure.Runtime(chat.runtime.service))
        assert (await chat.http.get("/sdk/t")).json() == (await anew.http.get("/sdk/t")).json()
    monkeypatch.setattr(recent, "THREADS_MAX", 1)
    await chat.loaded()
    assert len(recent._kept) == 1


async def test_a_reply_is_regenerated_after_its_message_s_upload_has_expired(chat, monkeypatch):
    id = (await chat.session.upload(tenure.File(b"png", "image/png")))["id"]
    part = {"type": "file", "providerMetadata": {"tenure": {"id": id}}}
    await chat.sdk("1", "look", part)
    monkeypatch.setattr(uploads, "_is_expired", lambda *_: True)
    assert "b'png'" in await chat.sdk("1", "look", part, trigger="regenerate-message")
    assert "24 hours" in await chat.sdk("2", "look", part)


@pytest.mark.parametrize("slow", ["watch", "stream"])
async def test_text_keeps_its_place_whichever_subscription_lags(slow, chat, world, monkeypatch):
    subscribe = getattr(Session, slow)

    async def lagging(*arguments):
        async with aclosing(subscribe(*arguments)) as notifications:
            async for each in notifications:
                await asyncio.sleep(0.02)
                yield each
                if isinstance(each, str) and each.endswith("Try 1"):
                    world.open()

    monkeypatch.setattr(Session, slow, lagging)
    frames = (await chat.sdk("1", "research")).split("data: ")[1:-1]
    said = [each.get("delta") or each.get("toolName") or "" for each in map(json.loads, frames)]
    assert "".join(said) == "I will look.searchTry 1 is done."
