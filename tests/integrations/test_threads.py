"""A framework's sync tools take their threads from their own session's share."""

import pytest

from tenure.testing import throwaway
from tenure.turn import jobs
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.model_server import text_of
from tests.support.sessions import output_of, questions
from tests.support.threads import Hang
from tests.support.waiting import eventually

SHARE = 42
"""More than asyncio's pool or anyio's has."""


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_hung_tools_stall_no_other_session_and_those_behind_them_never_start(
    framework, model, monkeypatch, caplog
):
    monkeypatch.setattr(jobs, "SESSION_THREADS_MAX", SHARE)
    hang, paid = Hang(), []

    def fetch(page: int) -> str:
        """Fetches a page."""
        hang(page)
        return "fetched"

    def pay(to: str) -> str:
        """Pays someone."""
        paid.append(to)
        return "paid"

    calls = {
        "hang": [("fetch", {"page": page}) for page in range(SHARE + 1)],
        "Ann": [("pay", {"to": "Ann"})],
        "Bo": [("pay", {"to": "Bo"})],
    }
    model.script = lambda messages: calls.get(text_of(messages[-1]), "Done.")
    async with throwaway(framework(model.url, [fetch, pay]), cancel_timeout=0.05) as runtime:
        bad = runtime.session("bad")
        try:
            await bad.send("hang", input_id="m")
            await eventually(lambda: len(hang.began) == SHARE)
            await eventually(lambda: "threads.exhausted" in caplog.text)
            assert await output_of(runtime.session("other"), "Ann") == "Done."
            await bad.interrupt()
            assert (await bad.result("m")).outcome == "cancelled"
            for each in await questions(bad, SHARE + 1):
                await bad.resolve(each.id, "fail")
        finally:
            hang.let_go()
        assert await output_of(bad, "Bo") == "Done."
    assert paid == ["Ann", "Bo"]
    assert len(hang.began) == SHARE
