"""A conversation in each framework: one that is finished, and one that waits for an approval."""

from functools import cached_property
from typing import ClassVar

import tests.integrations.conftest  # noqa: F401 - it keeps the frameworks from calling home
from tests.integrations import frameworks
from tests.integrations.model_server import text_of
from tests.support.sessions import output, output_of, question
from tests.upgrade.case import Case, parked

DONE = "Done: mail, refund."


def script(ledger):
    """A model that calls two tools in turn, and repeats all that it has heard when it is thanked.

    A conversation opens with the name of its case, under which each request goes in the ledger.
    """

    def reply(messages):
        heard = [each for each in messages if each["role"] not in ("system", "developer")]
        ledger.add(text_of(heard[0]), f"model hears {len(heard)}")
        results = [text_of(each) for each in heard if each["role"] == "tool"]
        if text_of(heard[-1]) == "thanks":
            return " | ".join(text for each in heard[1:] if (text := text_of(each)))
        if len(results) == 2:
            return f"Done: {', '.join(results)}."
        return [("refund", {"order": 7})] if results else [("mail", {"to": "ann"})]

    return reply


class Waiting(Case, abstract=True):
    outputs: ClassVar = {"go": DONE}
    done = ("mail", "refund", *(f"model hears {count}" for count in (1, 3, 5, 7)))

    @cached_property
    def agent(self):
        async def mail(to: str) -> str:
            """Mails someone."""
            return await self.do("mail")

        async def refund(order: int) -> str:
            """Refunds an order."""
            return await self.do("refund")

        return self.build(self.model_url, [mail, refund], ask=["refund"])

    async def before(self, session):
        await session.send(self.name, input_id="go")
        await parked(session)

    async def after(self, session):
        await output(session, "go")
        assert await output_of(session, "thanks") == f"mail | refund | {DONE} | thanks"


class Finished(Waiting, abstract=True):
    async def before(self, session):
        await super().before(session)
        await session.approve((await question(session)).id)
        await output(session, "go")


class PydanticAiWaiting(Waiting):
    build = staticmethod(frameworks.pydantic_ai)


class PydanticAiFinished(Finished):
    build = staticmethod(frameworks.pydantic_ai)


class OpenAiAgentsWaiting(Waiting):
    build = staticmethod(frameworks.openai_agents)


class OpenAiAgentsFinished(Finished):
    build = staticmethod(frameworks.openai_agents)


class LangGraphWaiting(Waiting):
    build = staticmethod(frameworks.langgraph)


class LangGraphFinished(Finished):
    build = staticmethod(frameworks.langgraph)
