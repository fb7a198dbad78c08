"""The least framework that can use a `Conversation`, for tests of what all frameworks share."""

import asyncio

from tenure.integrations import outages
from tenure.integrations.conversation import Conversation, recording
from tenure.integrations.options import Options


class Messages:
    def user(self, content, id):
        return {"user": content}

    def assistant(self, text, id):
        return {"assistant": text}

    def texts(self, message):
        return [message["assistant"]] if "assistant" in message else []

    def lines(self, message):
        return [(speaker.capitalize(), str(text)) for speaker, text in message.items()]

    def calls(self, message):
        return []

    def results(self, message):
        return []

    def shown(self, call):
        return call.value


def durable(run, deps=lambda turn: None, **options):
    """A Tenure agent that calls `run(deps)`."""

    async def agent(turn):
        conversation = await Conversation.open(turn, Options(**options), Messages())
        with conversation.entered():
            await conversation.track_given("deps", given := deps(turn))
            return await run(given)

    return agent


async def use(tool, *args, id="call", **how):
    """Calls a tool as a framework would: a sync one in a thread. Alone, nothing is recorded."""

    async def run():
        is_async = asyncio.iscoroutinefunction(tool)
        return await (tool(*args) if is_async else asyncio.to_thread(tool, *args))

    if conversation := recording():
        return await conversation.tool(tool.__name__, id, {}, run, **how)
    return await run()


async def ask(model, tokens=0, **how):
    """One exchange with `model(messages)`, which may be async."""
    conversation = recording()
    messages = [*conversation.past, {"user": conversation.prompt}]

    async def request():
        answer = model(conversation.fit(messages))
        return await answer if asyncio.iscoroutine(answer) else answer

    await conversation.note(lambda: messages)
    used = {"tokens": tokens} if tokens else {}
    text = await conversation.model(request, outages.is_outage, lambda _: (True, used), **how)
    await conversation.note(lambda: [*messages, {"assistant": text}])
    return text
