"""The official client, against a real `tenure acp` that gets killed."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

import acp
import pytest
from acp import schema

import tenure
from tests.extensions.servers.support import notes_command
from tests.support.fixtures import world as world
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("bubblewrap")

APP = "tests.integrations.front_ends.chat_app:support"


class Editor:
    def __init__(self):
        self.updates, self.asked, self.choices = [], asyncio.Queue(), asyncio.Queue()

    async def session_update(self, session_id, update, **_):
        if update.session_update.endswith("message_chunk"):
            self.updates.append((update.session_update.split("_")[0], update.content.text))

    async def request_permission(self, session_id, tool_call, options, **_):
        self.asked.put_nowait((tool_call, options))
        outcome = schema.AllowedOutcome(outcome="selected", option_id=await self.choices.get())
        return schema.RequestPermissionResponse(outcome=outcome)

    @property
    def text(self):
        return "".join(text for who, text in self.updates if who == "agent")

    async def open(self):
        self.session = (await self.agent.new_session(cwd="/project")).session_id

    def prompt(self, text):
        blocks = [schema.TextContentBlock(text=text)] if isinstance(text, str) else text
        return asyncio.create_task(self.agent.prompt(session_id=self.session, prompt=blocks))

    async def shows(self, ending):
        await eventually(lambda: self.text.endswith(ending))


@asynccontextmanager
async def editor():
    editor, command = Editor(), [sys.executable, "-m", "tenure", "acp", APP, "--home", "home"]
    how = {"env": dict(os.environ), "transport_kwargs": {"stderr": None}}
    async with acp.spawn_agent_process(editor, *command, **how) as (editor.agent, editor.process):
        about = await editor.agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
        assert about.agent_capabilities.load_session
        yield editor


async def kill(editor, prompting):
    editor.process.kill()
    await editor.process.wait()
    with pytest.raises(ConnectionError):
        await prompting


async def test_a_conversation_with_an_approval_goes_on_across_a_kill(world):
    async with editor() as first:
        await first.open()
        assert (await first.prompt("hi")).stop_reason == "end_turn"
        prompting = first.prompt("refund")
        asked, _ = await first.asked.get()
        assert asked.raw_input == {"order": 7}
        async with tenure.connect(home="home") as operator:
            assert [pending.id for pending in await operator.pending()] == [asked.tool_call_id]
        await kill(first, prompting)

    async with editor() as second:
        [listed] = (await second.agent.list_sessions(cwd="/project")).sessions
        second.session = listed.session_id
        await second.agent.load_session(cwd="/project", session_id=first.session, mcp_servers=[])
        assert (await second.asked.get())[0] == asked
        assert world.lines() == []
        second.choices.put_nowait("approve")
        assert (await second.prompt("thanks")).stop_reason == "end_turn"
        await second.shows("thanks")
    assert second.updates[:3] == [("user", "hi"), ("agent", "You said: hi"), ("user", "refund")]
    assert second.text == "You said: hiLet me look. Refunded.You said: thanks"
    assert world.lines() == ["refund"]


async def test_cancel_ends_a_turn_in_mid_answer_and_one_that_asks(world):
    async with editor() as user:
        await user.open()
        prompting = user.prompt("ramble")
        await user.shows("Try 1")
        await user.agent.cancel(session_id=user.session)
        assert (await prompting).stop_reason == "cancelled"

        prompting = user.prompt("refund")
        await user.asked.get()
        await user.agent.cancel(session_id=user.session)
        assert (await prompting).stop_reason == "cancelled"
    assert world.lines() == []


async def test_questions_of_every_kind_reach_the_user(world):
    async with editor() as user:
        await user.open()
        for text, choice, answer in [
            ("delegate", "deny", "No refund."),
            ("wire", "retry", "Wired."),
            ("outage", "resume", "Back."),
        ]:
            prompting = user.prompt(text)
            _, options = await user.asked.get()
            assert any("allow" in option.kind for option in options) == (text == "delegate")
            user.choices.put_nowait(choice)
            assert (await prompting).stop_reason == "end_turn"
            await user.shows(answer)


async def test_files_reach_the_agent_and_errors_reach_the_editor(world):
    async with editor() as user:
        await user.open()
        file = schema.EmbeddedResourceContentBlock(
            resource=schema.TextResourceContents(uri="file:///a.py", text="pass")
        )
        await user.prompt([schema.TextContentBlock(text="read"), file])
        await user.shows("You said: read\nfile:///a.py:\npass")
        with pytest.raises(acp.RequestError, match="RuntimeError"):
            await user.prompt("fail")
        image = schema.ImageContentBlock(data="cG5n", mime_type="image/png")
        blob = schema.BlobResourceContents(uri="file:///a.pdf", blob="cGRm")
        document = schema.EmbeddedResourceContentBlock(resource=blob)
        await user.prompt([schema.TextContentBlock(text="look"), image, document])
        await user.shows("You said: look + image/png b'png' + application/pdf b'pdf'")
        with pytest.raises(acp.RequestError, match="not base64"):
            await user.prompt([schema.ImageContentBlock(data="?", mime_type="image/png")])
        with pytest.raises(acp.RequestError, match="no session"):
            await user.agent.load_session(cwd="/", session_id="made up", mcp_servers=[])
        user.process.stdin.close()
        assert await user.process.wait() == 0


async def test_the_next_prompt_answers_a_question_also_after_a_load(world):
    async with editor() as user:
        await user.open()
        for text in "book", "Ada", "many":
            assert (await user.prompt(text)).stop_reason == "end_turn"
        await user.shows("says what it takes.")
        assert user.text.startswith(
            "Gladly. Your name?Hello, Ada. How many?\n\nAnswer with a whole"
        )
        user.updates.clear()
        await user.agent.load_session(cwd="/project", session_id=user.session, mcp_servers=[])
        assert (await user.prompt("4")).stop_reason == "end_turn"
        await user.shows("Booked for 4.")
        assert user.updates[:3] == [("user", "book"), ("agent", "Your name?"), ("user", "Ada")]


async def test_an_editors_mcp_servers_serve_the_threads_that_it_gives_them_to(world, tmp_path):
    (project := tmp_path / "project").mkdir()
    program, *words = notes_command(project, "--needs-key")
    key = schema.EnvVariable(name="NOTES_KEY", value="hunter-two")
    notes = schema.McpServerStdio(name="My Notes", command=program, args=words, env=[key])
    keyless = notes.model_copy(update={"name": "Keyless", "env": []})

    async with editor() as user:
        opened = await user.agent.new_session(cwd=str(project), mcp_servers=[keyless, notes])
        user.session = opened.session_id
        await user.prompt("note")
        await eventually(lambda: user.text.endswith(("}]", "No tools.")))
        assert "The MCP server Keyless" in user.text and "NOTES_KEY is not set" in user.text
        assert "owt-retnuh" in user.text and (project / "log").read_text() == "noted\n"

        await user.open()
        await user.prompt("note")
        await user.shows("No tools.")
        await user.agent.load_session(
            cwd=str(project), session_id=user.session, mcp_servers=[notes]
        )
        await user.prompt("note")
        assert (project / "log").read_text() == "noted\n" * 2
    files = [path for path in tmp_path.glob("home/**/*") if path.is_file()]
    assert files and not any(b"hunter-two" in file.read_bytes() for file in files)
