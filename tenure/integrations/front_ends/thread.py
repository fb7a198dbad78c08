"""A session's log, folded into what one user may see of it."""

from __future__ import annotations

from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Literal

from tenure.api.session import Session
from tenure.integrations.chat import worded
from tenure.integrations.front_ends.results import readable
from tenure.integrations.front_ends.view import View
from tenure.kernel import events as e
from tenure.kernel.errors import NotFound
from tenure.kernel.events import Event, Json, Payload
from tenure.kernel.model import ACTING, CHILD, EFFECT, STEP
from tenure.kernel.patch import patched
from tenure.kernel.results import CLIENT_TOOL, USER, Outcome, Result, takes_text
from tenure.kernel.states import PAUSED, WAITING_APPROVAL
from tenure.values.data import copy_of

REPLY = ":reply"
"""The id of a reply is that of its input and this, and the ids of its parts begin with that."""

_FAILED, _CUT_OFF = "The tool failed.", "The turn ended before the result came."


@dataclass
class Part:
    """A piece of a reply. A `client` part is a call of a front end's own tool."""

    kind: Literal["text", "reasoning", "question", "tool", "client"]
    id: str
    text: str = ""
    name: str = ""
    arguments: Payload = field(default_factory=dict)
    is_over: bool = False
    """The call has its `result` or its `error`."""
    result: Json = None
    error: str | None = None
    after: int = 0
    """How much of the turn's live text there was when the part came."""

    @property
    def is_prose(self) -> bool:
        return self.kind in ("text", "reasoning")


@dataclass(eq=False)
class Entry:
    """An input, and all that the log has of its reply."""

    input_id: str
    message_id: str
    content: Json = None
    is_from_client: bool = False
    state: Json = None
    """The state that the client sent with it."""
    turn: int | None = None
    earlier: list[Entry] = field(default_factory=list)
    """The inputs of the turn that it joined, as the answer to a question does."""
    successor: Entry | None = None
    """The input that joined after it, and has the rest of the turn's reply."""
    parts: list[Part] = field(default_factory=list)
    """In the log's order. Of the text, the log has only what a step's result holds."""
    result: Result | None = None
    said: str = ""
    may_be_missed: bool = False
    """Its turn acted, waited or was recovered, so a client may well have left before the reply."""

    @property
    def reply_id(self) -> str:
        return self.input_id + REPLY

    @property
    def is_over(self) -> bool:
        return bool(self.result or self.successor)


class Thread:
    """A session's entries in order, and its saved state."""

    def __init__(self, session: Session, view: View) -> None:
        self._session, self.view = session, view
        self.entries: dict[str, Entry] = {}
        self.state: Payload = {}
        self.seq = self.turn_seq = 0
        """The last event that it has had, and the one with which the latest turn began."""
        self.approved: dict[str, bool] = {}
        """Whether each of the caller's approvals that has been closed was granted, by its id."""
        self.used_ids: set[str] = set()
        self.gone: set[str] = set()
        """The ids of the messages and replies that have left the history."""
        self.replaced: dict[str, Entry] = {}
        """The entries that have left it and whose place another has taken, by message id."""
        self._rewound: dict[str, Entry] = {}
        """Those whose place is still open. A request that was cut off may yet send one again."""
        self._messages: dict[str, Entry] = {}
        self._delayed: dict[str, Entry] = {}
        self._in_turn: list[Entry] = []
        self._calls: dict[str, Part | None] = {}
        """The turn's calls. Those that the user does not see have no part."""
        self._nested: set[str] = set()

    def copy(self, session: Session) -> Thread:
        """A thread that goes on by itself. The two share only the entries that cannot change."""
        changing = {*self._in_turn, *self._delayed.values(), *self.unfinished}
        twins = {each: copy(each) for each in changing}
        parts = {id(part): copy(part) for each in changing for part in each.parts}
        for twin in twins.values():
            twin.parts = [parts[id(part)] for part in twin.parts]
            twin.earlier = [twins.get(each, each) for each in twin.earlier]
            twin.successor = twin.successor and twins.get(twin.successor, twin.successor)

        def with_twins(entries: dict[str, Entry]) -> dict[str, Entry]:
            return {key: twins.get(each, each) for key, each in entries.items()}

        new = copy(self)
        new._session, new.state = session, copy_of(self.state)
        new.approved, new.used_ids = dict(self.approved), set(self.used_ids)
        new.gone, new._nested = set(self.gone), set(self._nested)
        new.entries, new._messages = with_twins(self.entries), with_twins(self._messages)
        new.replaced, new._rewound = with_twins(self.replaced), with_twins(self._rewound)
        new._delayed = with_twins(self._delayed)
        new._in_turn = [twins[each] for each in self._in_turn]
        new._calls = {call: part and parts[id(part)] for call, part in self._calls.items()}
        return new

    async def read(self) -> None:
        with suppress(NotFound):
            async for event in self._session.events(self.seq):
                self.add(event)

    def of_message(self, id: str) -> Entry | None:
        return self._messages.get(id)

    @property
    def running(self) -> Entry | None:
        return self._in_turn[-1] if self._in_turn else None

    @property
    def unfinished(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if not entry.is_over]

    @property
    def open_calls(self) -> set[str]:
        """The ids of the parts for the calls that are under way."""
        return {part.id for part in self._calls.values() if part and not part.is_over}

    def add(self, event: Event, after: int = 0) -> None:
        """Folds an event, once. `after` is the length of the turn's live text when it came."""
        if event.seq <= self.seq:
            return
        self.seq, about = event.seq, event.payload
        match event.type:
            case e.SessionCreated.TYPE:
                self.state = about.get("data") or {}
            case e.SessionSnapshot.TYPE:
                self.state = about["session"].get("data") or {}
            case e.InputAdmitted.TYPE:
                self._admit(about)
            case e.InputPromoted.TYPE:
                self._promote(about)
            case e.InputDropped.TYPE if about["input_id"] in self.entries:
                self.entries[about["input_id"]].result = Result(Outcome.DROPPED)
            case e.TurnStarted.TYPE:
                self.turn_seq = event.seq
            case e.TurnEnded.TYPE:
                self._end(about)
            case e.TurnInherited.TYPE:
                self._inherit(about)
            case e.SessionRewound.TYPE:
                self._rewind(about)
            case _ if entry := self.running:
                count = len(entry.parts)
                self._in_reply(entry, event)
                for part in entry.parts[count:]:
                    part.after = after

    # ---- Inputs and turns ----

    def _admit(self, about: Payload) -> None:
        id, message_id = about["input_id"], about.get("client", {}).get("message_id")
        entry = Entry(id, message_id or id, about["content"], is_from_client=bool(message_id))
        entry.state = about.get("client", {}).get("state")
        entry.may_be_missed = about.get("receipt", {}).get("status") != "admitted"
        self.used_ids.add(id)
        if "due" in about:
            self._delayed[id] = entry
        else:
            self._keep(entry)

    def _keep(self, entry: Entry) -> Entry:
        if replaced := self._messages.get(entry.message_id):
            self._remove(replaced)
        self.entries[entry.input_id] = self._messages[entry.message_id] = entry
        self.gone.discard(entry.message_id)
        self.replaced |= self._rewound
        self.replaced.pop(entry.message_id, None)
        self._rewound.clear()
        return entry

    def _remove(self, entry: Entry) -> None:
        del self.entries[entry.input_id], self._messages[entry.message_id]
        self.gone |= {entry.message_id, entry.reply_id}
        self._rewound[entry.message_id] = entry

    def entry(self, id: str) -> Entry:
        """An input's entry. It has no content if the input's admission was pruned."""
        return self.entries.get(id) or self._keep(self._delayed.pop(id, Entry(id, id)))

    def _promote(self, about: Payload) -> None:
        entry = self.entry(about["input_id"])
        entry.turn, entry.earlier = about["turn"], self._in_turn[:]
        if before := self.running:
            before.successor = entry
        self._in_turn.append(entry)

    def _end(self, about: Payload) -> None:
        entry = self.running or self.entry(about["input_ids"][-1])
        entry.result, entry.said = _result_of(about), about.get("said", "")
        for part in self._calls.values():
            if part and not part.is_over:
                part.is_over, part.error = True, _CUT_OFF
        self.state = patched(self.state, about["state"]) if about.get("state") else self.state
        self._in_turn, self._calls, self._nested = [], {}, set()

    def _inherit(self, about: Payload) -> None:
        id, inputs = f"turn-{about['turn']}", about["inputs"]
        parts = [part for each in inputs for part in (each if isinstance(each, list) else [each])]
        entry = Entry(id, id, inputs[0] if len(inputs) == 1 else parts, turn=about["turn"])
        entry.result, entry.said = _result_of(about), about.get("said") or ""
        entry.may_be_missed = any(call["kind"] in ACTING for call in about["calls"])
        self._keep(entry)

    def _rewind(self, about: Payload) -> None:
        is_later = False
        for entry in list(self.entries.values()):
            if entry.turn is not None:
                is_later = entry.turn > about["after_turn"]
            if is_later:
                self._remove(entry)
        self.state = patched(self.state, about["state"]) if about.get("state") else self.state

    # ---- Replies ----

    def _in_reply(self, entry: Entry, event: Event) -> None:
        type, about = event.type, event.payload
        if type == e.ApprovalRelayed.TYPE:
            type, about = about["type"], about["payload"]
        stops = type == e.StateChanged.TYPE and about["to"] in (PAUSED, WAITING_APPROVAL)
        if stops or type == e.TurnResumed.TYPE or about.get("kind") in ACTING:
            entry.may_be_missed = True
        if type == e.QuestionAsked.TYPE and about.get("to") == USER:
            self._ask(entry, about)
        elif type.startswith("question.") and (part := self._calls.get(about["id"])):
            answer = about.get("value", {"error": "The client gave no result."})
            part.is_over, part.result, part.error = True, answer.get("result"), answer.get("error")
        elif type.startswith("approval.") and type != e.ApprovalRequested.TYPE:
            if about.get("to") == USER or self.view.staff:
                self.approved[about["id"]] = type == e.ApprovalGranted.TYPE
        elif type.startswith("item.") and "call" in about:
            self._call(entry, event)

    def _ask(self, entry: Entry, about: Payload) -> None:
        id, asked = about["id"], about["preview"]
        if about["name"] == CLIENT_TOOL:
            part = self._calls[id] = Part("client", f"{entry.reply_id}:client:{id}")
            part.name, part.arguments = asked["name"], asked["arguments"]
            entry.parts.append(part)
        elif takes_text(about["schema"]):
            text = worded(asked, about.get("misfit"), about["schema"])
            entry.parts.append(Part("question", f"{entry.reply_id}:question:{id}", text))

    def _call(self, entry: Entry, event: Event) -> None:
        about, call = event.payload, event.payload["call"]
        if call not in self._calls:
            part = self._calls[call] = self._tool(f"{entry.reply_id}:tool:{event.seq}", about)
            entry.parts += [part] if part else []
            if about.get("inside"):
                self._nested.add(call)
        part = self._calls[call]
        if part and event.type == e.ItemFailed.TYPE:
            part.is_over, part.error = True, _FAILED  # The cause may quote anything.
        elif event.type == e.ItemCompleted.TYPE:
            if part:
                part.is_over, part.error = True, None
                part.result = readable(about.get("value")) if self.view.opens(part.name) else None
            if "reasoning" in about and self.view.show_reasoning:
                entry.parts.append(reasoning_after(entry, _text_at(about["reasoning"], about)))
            if "echo" in about and call not in self._nested:
                entry.parts.append(Part("text", "", _text_at(about["echo"], about)))

    def _tool(self, id: str, first: Payload) -> Part | None:
        """A call is a tool if a model asked for it, if it is an effect, or if the app names it."""
        kind, name, key = first.get("kind"), first.get("name", ""), first.get("key")
        is_node = isinstance(key, list) and bool(key) and isinstance(key[0], list)
        is_own = not (first.get("inside") or is_node)
        is_tool = is_own and (kind == EFFECT or (kind == STEP and "arguments" in first))
        is_named = kind in (STEP, EFFECT, CHILD) and name in self.view.show_tools
        if not ((is_tool or is_named) and self.view.lists(name)):
            return None
        match first.get("arguments") if self.view.opens(name) else None:
            case [dict(arguments)] | dict(arguments):
                return Part("tool", id, name=name, arguments=arguments)
            case others:
                return Part("tool", id, name=name, arguments={"args": others} if others else {})


def reasoning_after(entry: Entry, text: str) -> Part:
    """The reasoning that follows the entry's parts. It has one id while live and once recorded."""
    count = sum(part.kind == "reasoning" for part in entry.parts)
    return Part("reasoning", f"{entry.reply_id}:reasoning:{count}", text)


def _text_at(place: str | list[Json], outcome: Payload) -> str:
    return place if isinstance(place, str) else str(reduce(getitem, place, outcome["value"]))


def _result_of(ended: Payload) -> Result:
    return Result(Outcome(ended["outcome"]), ended.get("output"))
