"""A streaming agent for any OpenAI-compatible endpoint, with no framework.

    pip install openai
    export OPENAI_BASE_URL=http://localhost:8080/v1 OPENAI_API_KEY=none OPENAI_MODEL=my-model
    tenure run examples/chat.py:chat

Stop it or kill it at any point, and start it again: the conversation goes on.
"""

import os

import openai
from openai.types.chat import ChatCompletionMessageParam as Message

import tenure

MODEL = os.environ.get("OPENAI_MODEL", "gpt-4o-mini")
INSTRUCTIONS = "You are a helpful assistant. Be brief."
TURNS_REMEMBERED = 20

client = openai.AsyncOpenAI()


async def chat(turn: tenure.Turn) -> str:
    messages: list[Message] = [{"role": "system", "content": INSTRUCTIONS}]
    for past in await turn.history(last=TURNS_REMEMBERED):
        if past.outcome == "succeeded":
            messages.append({"role": "user", "content": past.text})
            messages.append({"role": "assistant", "content": past.output})
    messages.append({"role": "user", "content": turn.text})
    # A model call is safe to repeat, so it is a step. Once its reply is stored, it is never redone.
    return await turn.step("reply", complete, turn, messages, retries=1, timeout=300)


async def complete(turn: tenure.Turn, messages: list[Message]) -> str:
    pieces, finished = [], False
    try:
        stream = await client.chat.completions.create(model=MODEL, messages=messages, stream=True)
        async with stream:
            async for chunk in stream:
                for choice in chunk.choices:
                    pieces.append(choice.delta.content or "")
                    turn.emit(pieces[-1])
                    finished |= choice.finish_reason is not None
    except (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError) as error:
        # The session pauses, keeping the turn, until it is resumed.
        raise tenure.Unavailable(f"{client.base_url}: {error}") from error
    if not finished:
        raise tenure.Unavailable("The reply broke off.")
    return "".join(pieces)
