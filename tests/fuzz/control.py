"""The control channel: a command's lines are served, or else the command is stopped for a fault."""

import asyncio
import json
from contextlib import contextmanager
from pathlib import Path

from pydantic_core import to_json

from tenure.extensions.author import PROTOCOL, Access
from tenure.extensions.manifest import Command
from tenure.extensions.run import control
from tenure.extensions.run.caller import ToolCaller
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import CallState
from tenure.extensions.run.pipe import MESSAGE_MAX_BYTES, Pipe
from tests.fuzz.mutation import lines

_SECRET = "s3cr3t"


def seeds():
    ready, admit = {"type": "ready", "protocol": PROTOCOL}, {"type": "admit"}
    progress = {"type": "progress", "message": "Half", "fraction": 0.5}
    result = {"type": "result", "value": {"a": [1, 2.5, None, _SECRET]}}
    yield lines([ready, result])
    yield lines([ready, progress, {"type": "pong"}, {"type": "ask", "question": "Sure?"}, result])
    yield lines([ready, admit, progress, result])
    yield lines([ready, admit, {"type": "error", "message": _SECRET, "done": False}])
    yield lines([ready, {"type": "ask", "question": "no"}, {"type": "error", "message": "No."}])


@contextmanager
def fuzzing():
    def feed(data):
        errors.clear()
        for resource in (None, "bank"):
            runner.get_loop().run_until_complete(_converse(data, resource))
        assert not errors, errors

    with asyncio.Runner() as runner:
        errors = []
        runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
        yield feed


class _Caller(ToolCaller):
    """Shows what it is told, as a terminal or a client does."""

    async def ask(self, question):
        self.shown.append(question)
        return await super().ask(question) if question == "no" else "yes"

    def progress(self, message, fraction):
        assert fraction is None or 0 <= fraction <= 1
        self.shown.append(message)


class _Writer(list):
    write = list.append

    def is_closing(self):
        return False


async def _converse(data, resource):
    async def admit(**_):
        return Access("https://bank.example", _SECRET)

    reader, sent = asyncio.StreamReader(MESSAGE_MAX_BYTES), _Writer()
    reader.feed_data(data)
    reader.feed_eof()
    state, caller, command = CallState("a.b", 3600), _Caller("local"), Command(resource=resource)
    caller.shown = shown = []
    job = Job("b", command, {}, {}, Path(), None, "id", 3600, None, state, caller, admit)
    try:
        await control.converse(job, Pipe(reader, sent))
    finally:
        state.finish()
    assert all(json.loads(line)["type"] for line in sent)
    if state.stopping.done():
        assert state.stopping.result().outcome == "execution_failed"
        shown.append(str(state.stopping.result()))
    else:
        assert reader.at_eof()
    if job.reported.done():
        ending = job.reported.result()
        assert job.began or ending.certainty == "not_done" or not ending.error
        shown += [json.loads(json.dumps(ending.value, allow_nan=False)), str(ending.error)]
    to_json(shown)
