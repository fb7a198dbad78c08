"""A stand-in for a model, which needs no key and no network."""

import asyncio
import json
import re

from pydantic_ai import BinaryContent
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

STORY = (
    "Once upon a time a kettle was sent to the wrong house. It whistled there every morning, "
    "though no one had filled it, until the neighbours came to see what the matter was. They read "
    "the label, carried it three doors down, and found a woman who had been waiting for her tea "
    "since Tuesday. She put it on at once, and asked them all to stay. The end."
)
THOUGHTS = {
    "ask": "I need the order's number first.",
    "find_order": "I will look the order up.",
    "refund": "The order can be refunded, if staff agree.",
}


def decide(last):
    """What to do after the last part of a conversation: say something, or call a tool."""
    if last.part_kind == "tool-return":
        if last.tool_name == "ask":
            return _look_up(last.content)
        if last.tool_name == "find_order":
            return "refund", {"number": int(re.search(r"\d+", last.content)[0])}
        return last.content
    parts = [last.content] if isinstance(last.content, str) else last.content
    text = " ".join(part for part in parts if isinstance(part, str))
    if files := [part for part in parts if isinstance(part, BinaryContent)]:
        return f"I got your {files[0].media_type} file of {len(files[0].data)} bytes."
    if "refund" in text.lower():
        return _look_up(text)
    if "story" in text.lower():
        return STORY
    return f"You said: {text}. Ask me for a refund or a story, or send me an image."


def _look_up(text):
    if number := re.search(r"\d{1,9}", text):
        return "find_order", {"number": int(number[0])}
    return "ask", {"question": "What is the order's number?"}


async def stream(messages, info):
    decision = decide(messages[-1].parts[-1])
    if isinstance(decision, str):
        for word in re.findall(r"\S+\s*", decision):
            await asyncio.sleep(0.05)
            yield word
    else:
        name, arguments = decision
        yield {0: DeltaThinkingPart(content=THOUGHTS[name])}
        yield {1: DeltaToolCall(name, json.dumps(arguments))}


scripted = FunctionModel(stream_function=stream)
