"""Every framework's agent runs in a worker."""

from tests.integrations.frameworks import FRAMEWORKS
from tests.support.sessions import leaves_memory, output_of, question
from tests.support.world import World
from tests.workers.support import pooled


async def test_a_conversation_asks_replays_and_remembers(model, monkeypatch, tmp_path):
    def script(messages):
        if messages[-1]["role"] == "tool" or len(messages) > 3:
            return "All done."
        return [("refund", {"order": "7"})]

    model.script = script
    monkeypatch.setenv("MODEL_URL", model.url)
    async with pooled("tests.workers.in_frameworks:AGENTS", idle_timeout=0.05) as runtime:
        for done, make in enumerate(FRAMEWORKS, 1):
            session = runtime.session(agent=make.__name__)
            await session.send("Refund order 7.", input_id="in")
            approval = await question(session)
            await leaves_memory(runtime, session)
            await session.approve(approval.id)
            assert (await session.result("in")).output == "All done."
            assert World(tmp_path).lines() == ["7"] * done

            assert await output_of(session, "Thanks.") == "All done."
            assert ("user", "Refund order 7.") in model.heard()
            await output_of(session, "Goodbye.")
            said = [text for role, text in model.heard() if role == "user"]
            assert said == ["Refund order 7.", "Thanks.", "Goodbye."]
            assert len(model.requests) == 4 * done
            for whole, calls in (await session.result("in"), 2), (await session.snapshot(), 4):
                assert whole.spent["tokens"] == 10 * calls
                assert whole.spent["input_tokens/scripted"] == 7 * calls
