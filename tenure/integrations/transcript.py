"""A conversation's messages, kept in the records of its turns.

A turn writes *notes*, each a step whose result says how the list of messages has changed. Notes
survive a cancel and a failure, as `turn.state` does not. A note holds no long value that the turn
has on record already, such as an input or a model's answer: it says where to copy it from.

    {"edits":  [edit, ...], as `message_edits` has them,
     "copies": [[path in the edits, digest of a recorded value, path in that value], ...],
     "heard":  how many of the turn's inputs the messages hold,
     "from":   the first turn of the history that it edits, unless it only adds to the end}

An edit of the message that stands for the turns before that one is marked as `"preface"`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from itertools import dropwhile
from operator import getitem
from typing import Protocol, TypeAlias

from pydantic_core import to_json

from tenure.integrations.content import Content, content_of, encodings_of
from tenure.integrations.message_edits import KEEP_ALL, edited, fingerprint, is_new, keeps_start
from tenure.integrations.outages import says_too_long
from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import APPROVAL, EFFECT, QUESTION, STEP
from tenure.kernel.results import PastCall, PastTurn, text_of
from tenure.values.data import copy_of

NOTE = "transcript"
"""The name of the step that writes a note."""

NOT_STARTED = "This call was not started: the turn ended first."
UNKNOWN = "The turn ended while this call ran. It is unknown whether it took place."
TOO_LONG = "This call was done. Its result is left out for its length, as that turn then failed."
REWOUND = (
    "(Messages were removed from this conversation here. These calls were made in them, and were "
    "not undone. Do not make them again unless you are asked for another.)"
)
BY_NODES = "$nodes"
"""Stands for the result of a call that a graph's own nodes may have run. It lists their values."""

USER, ASSISTANT, TOOL_CALL, TOOL_RESULT = "User", "Assistant", "Tool call", "Tool result"
"""Whose a line is, in the text that a summariser reads."""

Rewrites: TypeAlias = list[tuple[str, Json]]
"""Changes of messages in place, in order: a message's fingerprint, and what it became."""

_FAILED_RESULT_MAX = 16 * 1024
_OVERFLOWED_RESULT_MAX = 1024
_EFFECTS_TOLD = 50
_NO_LONGER_KEPT = "(no longer kept)"


class Dialect(Protocol):
    """How a framework writes its messages, as JSON."""

    def user(self, content: Content, id: str, /) -> Json: ...

    def assistant(self, text: str, id: str) -> Json: ...

    def texts(self, message: Json) -> Iterable[str]:
        """What a model says in the message."""

    def lines(self, message: Json) -> Iterable[tuple[str, str]]:
        """What a summariser reads of the message: each part's speaker and text."""

    def calls(self, message: Json) -> Iterable[tuple[str, str]]:
        """The id and tool name of each call that the message asks for."""

    def results(self, message: Json) -> Iterable[str]:
        """The ids of the calls that the message answers."""

    def result(self, id: str, tool: str, value: Json, *, ok: bool) -> Json:
        """A message that answers a call: with its recorded value, or with why there is none."""

    def shown(self, call: PastCall) -> Json:
        """What a model may see of a finished call's recorded value."""


def recall(turns: list[PastTurn], rewrites: Mapping[int, Rewrites], dialect: Dialect) -> list[Json]:
    """The messages of finished turns. Every tool call in them has its result."""
    first = turns[0].number if turns else 0
    return without_orphans(extended([], turns, rewrites, dialect, first, []), [], dialect)


def extended(
    messages: list[Json],
    turns: list[PastTurn],
    rewrites: Mapping[int, Rewrites],
    dialect: Dialect,
    first: int,
    preface: list[Json],
) -> list[Json]:
    """The messages after more turns. It may change the list that it is given.

    They begin with the `preface`, and then the turn with the number `first`. The `rewrites`
    are those of rewound turns, by the number of the turn that they follow.
    """
    reader = _NoteReader(first, preface)
    for turn in turns:
        messages += rewind_notice(turn.number, turn.kept_effects, dialect)
        if not turn.retried and (kept := _to_recall(turn)):
            messages = _after(*kept, messages, dialect, reader)
        if turn.number in rewrites:
            _rewrite(messages, rewrites[turn.number], dialect)
    return messages


def rewrites_of(turn: PastTurn) -> Rewrites:
    """What a turn changed in place, as far as later turns would see it."""
    if not (kept := _to_recall(turn)):
        return []
    (turn, late), sources = kept, _sources(turn)
    notes = (call.value for call in turn.calls if _is_note(call) and call.status == "done")
    edits = [edit for note in notes for edit in edits_of(note, sources)]
    edits += (edit for note in late for edit in note["edits"])
    return [
        pair
        for edit in edits
        if "was" in edit
        for pair in zip(edit["was"], edit["add"], strict=True)
    ]


def _rewrite(messages: list[Json], rewrites: Rewrites, dialect: Dialect) -> None:
    """Applies the rewrites, but for those that change who speaks or which calls a message has."""

    def role(message: Json) -> object:
        is_users = any(speaker == USER for speaker, _ in dialect.lines(message))
        return is_users, dict(dialect.calls(message)), set(dialect.results(message))

    places = defaultdict[str, list[int]](list)
    for at, message in enumerate(messages):
        places[fingerprint(message)].append(at)
    for was, new in rewrites:
        if was in places and role(messages[places[was][0]]) == role(new):
            for at in places.pop(was):
                messages[at] = copy_of(new)
                places[fingerprint(new)].append(at)


class _NoteReader:
    """Applies notes to a history that may begin with another turn than theirs did."""

    def __init__(self, first: int, preface: list[Json]) -> None:
        self._first, self._preface = first, preface
        self.ahead = len(preface)
        """How many messages come ahead of the turns that are left out, and have no position."""

    def apply(self, messages: list[Json], edits: list[Payload], note: Payload) -> list[Json]:
        first = note.get("from", 1)
        if first == self._first or edits[:1] == [KEEP_ALL]:
            return edited(messages, edits)
        edits = [_without_preface(edit) if "preface" in edit else edit for edit in edits]
        if first > self._first:
            return edited(messages, edits)
        ahead, rest = messages[: self.ahead], messages[self.ahead :]
        if not keeps_start(edits):
            ahead = self._preface
        elif "add" in edits[0]:  # It goes before all else, as a system prompt does.
            ahead, edits = [*edits[0]["add"], *ahead], edits[1:]
        self.ahead = len(ahead)
        return [*ahead, *edited(rest, edits)]


def _without_preface(edit: Payload) -> Payload:
    """Leaves a place as it is, since the preface that was edited there is another history's."""
    return {"keep": edit["for"]}


def without_orphans(messages: list[Json], preface: list[Json], dialect: Dialect) -> list[Json]:
    """Where older turns are left out, the first messages may answer calls that went with them."""
    start = len(preface) if messages[: len(preface)] == preface else 0
    rest = dropwhile(lambda message: any(dialect.results(message)), messages[start:])
    return [*messages[:start], *rest]


def rewind_notice(number: int, effects: list[PastCall], dialect: Dialect) -> list[Json]:
    """The message, if any, that tells the model before a turn of what rewound turns did."""
    if not effects:
        return []
    return [dialect.user(rewind_text(effects, dialect), f"turn-{number}-rewound")]


def rewind_text(effects: list[PastCall], dialect: Dialect) -> str:
    lines = [_what_it_did(call, dialect) for call in effects[-_EFFECTS_TOLD:]]
    if len(effects) > _EFFECTS_TOLD:
        earlier = ", ".join(dict.fromkeys(call.name for call in effects[:-_EFFECTS_TOLD]))
        lines.insert(0, f"- {len(effects) - _EFFECTS_TOLD} earlier calls of {earlier}")
    return "\n".join([REWOUND, *lines])


def _what_it_did(call: PastCall, dialect: Dialect) -> str:
    given = call.arguments if isinstance(call.arguments, list) else filter(None, [call.arguments])
    made = f"- {call.name}({', '.join(to_json(each).decode() for each in given)})"
    if call.status == "failed":
        return f"{made} failed: {call.error or 'the error had no message.'}"
    if call.status != "done":
        return f"{made} may have taken place."
    if call.value is None or (result := shown(call, dialect)) is None:
        return f"{made} was done."
    return f"{made} was done. Its result: {to_json(result).decode()}"


def shown(call: PastCall, dialect: Dialect) -> Json:
    """A result whose class the app has since lost must not fail every later turn."""
    try:
        return dialect.shown(call)
    except Conflict:
        return _NO_LONGER_KEPT


def edit_notice(name: str, arguments: Json) -> str:
    """What the model is told when a person has edited a call before approving it."""
    edited = to_json(arguments).decode()
    return f"(A person edited your call of {name}, and approved it with these arguments: {edited})"


def _to_recall(turn: PastTurn) -> tuple[PastTurn, list[Payload]] | None:
    """The part of a turn that later turns see, if any, and its late edits.

    An input or a result that the model refused must not fail every later turn too. So a failed
    turn is kept only as far as it acted, without its last calls' long results.
    """
    if turn.outcome != "failed":
        return turn, []
    acts = [at for at, call in enumerate(turn.calls) if is_tool(call) or call.kind == EFFECT]
    if not acts:
        return None
    if not is_tool(turn.calls[acts[-1]]):
        return turn, []
    calls = turn.calls[: acts[-1] + 1]
    noted = max((at for at, call in enumerate(calls) if _is_note(call) and _adds(call)), default=0)
    began = next(at for at in acts if at >= noted and is_tool(calls[at]))
    last_round = [_brief(call) for call in calls[began:] if not _is_note(call)]
    return replace(turn, calls=[*calls[:began], *last_round]), list(_late_edits(turn, began))


def _brief(call: PastCall, limit: int = _FAILED_RESULT_MAX) -> PastCall:
    is_long = is_tool(call) and len(to_json(call.value)) > limit
    return replace(call, value=TOO_LONG) if is_long else call


def _late_edits(turn: PastTurn, began: int) -> Iterator[Payload]:
    """Notes of what became of older messages in a last round of tools, without its results."""
    sources = _sources(turn)
    for call in turn.calls[began:]:
        if _is_note(call) and call.status == "done":
            edits = edits_of(call.value, sources)
            if (changes := edits[:-1] if _adds(call) else edits) != [KEEP_ALL]:
                yield call.value | {"edits": changes}
            if _adds(call):
                return


def _adds(note: PastCall) -> bool:
    """Whether a note adds messages to the end."""
    last = note.value["edits"][-1:] if note.status == "done" else ()
    return any("keep" not in edit and "for" not in edit for edit in last)


def _sources(turn: PastTurn) -> dict[str, Json]:
    values = [*turn.inputs, *(call.value for call in turn.calls if not _is_note(call))]
    values += (each for content in turn.inputs for each in encodings_of(content))
    return {digest(value): value for value in values}


def _after(
    turn: PastTurn, late: list[Payload], messages: list[Json], dialect: Dialect, reader: _NoteReader
) -> list[Json]:
    """The messages after a finished turn: its notes, and then what it ended too soon to note."""
    sources, heard, added = _sources(turn), 0, 0
    tools: dict[str, PastCall] = {}
    unanswered: dict[str, str] = {}
    approvals: list[PastCall] = []
    nodes: dict[str, list[PastCall]] = {}
    for call in turn.calls:
        if _is_note(call) and call.status == "done":
            edits, heard = edits_of(call.value, sources), call.value["heard"]
            messages = reader.apply(messages, edits, call.value)
            added += sum(len(edit["add"]) for edit in edits if is_new(edit))
            unanswered = _open_calls(messages[-added:], dialect)
            # Some models use one id again and again, so an answered call's record must go.
            tools = {id: tools[id] for id in unanswered if id in tools}
            nodes = {id: nodes.get(id, []) for id in unanswered}
            approvals = approvals if unanswered else []
        elif call.kind == APPROVAL and (call.value or {}).get("arguments"):
            approvals.append(call)
        elif is_tool(call):
            tools[call.key] = call
        elif _is_node_that_began(call):
            for each in nodes.values():
                each.append(call)
    if late:
        messages = _after_late_edits(messages, late, dialect, reader)
    cut_off = _unnoted(turn.said, messages[-added:], dialect) if turn.said and added else ""
    for id, tool in unanswered.items():
        value, ok = _outcome(tools.get(id))
        if id not in tools and nodes[id]:
            value, ok = {BY_NODES: [call.value for call in nodes[id]]}, False
        messages.append(dialect.result(id, tool, value, ok=ok))
    if added and turn.outcome == "failed" and says_too_long(turn.error or ""):
        own = added + len(unanswered)
        messages[-own:] = _without_long_results(messages[-own:], turn, dialect)
    ran = {tools[id].name for id in unanswered if id in tools}
    if notices := [edit_notice(v.name, v.value["arguments"]) for v in approvals if v.name in ran]:
        messages.append(dialect.user("\n".join(notices), f"turn-{turn.number}-edited"))
    if cut_off:
        messages.append(dialect.assistant(cut_off, f"turn-{turn.number}-cut-off"))
    if turn.outcome != "failed" and (unheard := _less_answers(turn)[heard:]):
        content = content_of(unheard, strict=False)
        messages.append(dialect.user(content, f"turn-{turn.number}-unheard"))
    return messages


def _after_late_edits(
    messages: list[Json], notes: list[Payload], dialect: Dialect, reader: _NoteReader
) -> list[Json]:
    """Takes them back if they part a call from its result, which may be why the turn failed."""
    ahead, changed = reader.ahead, messages[:]
    for note in notes:
        changed = reader.apply(changed, note["edits"], note)
    is_paired = _unpaired(changed, dialect) <= _unpaired(messages, dialect)
    if not is_paired or _open_calls(changed, dialect) != _open_calls(messages, dialect):
        reader.ahead = ahead
        return messages
    return changed


def _unpaired(messages: list[Json], dialect: Dialect) -> Counter[str]:
    calls = Counter(id for message in messages for id, _ in dialect.calls(message))
    results = Counter(id for message in messages for id in dialect.results(message))
    return (calls - results) + (results - calls)


def _less_answers(turn: PastTurn) -> list[Json]:
    """The turn's inputs, less those that answered a question. The model has those from a tool."""
    inputs = turn.inputs[:]
    for call in turn.calls:
        if call.kind == QUESTION and call.status == "done":
            same = (at for at, each in enumerate(inputs) if at and text_of([each]) == call.value)
            if at := next(same, 0):
                del inputs[at]
    return inputs


def _without_long_results(messages: list[Json], turn: PastTurn, dialect: Dialect) -> Iterator[Json]:
    """Shortens the results of a turn that overflowed, which would push all earlier turns out."""
    names = dict(call for message in messages for call in dialect.calls(message))
    calls = {call.key: call for call in turn.calls if is_tool(call)}
    for message in messages:
        ids = list(dialect.results(message))
        is_known = ids and all(id in calls and id in names for id in ids)
        if not is_known or len(to_json(message)) <= _OVERFLOWED_RESULT_MAX:
            yield message
            continue
        for id in ids:
            value, ok = _outcome(_brief(calls[id], _OVERFLOWED_RESULT_MAX))
            yield dialect.result(id, names[id], value, ok=ok)


def _unnoted(said: str, messages: list[Json], dialect: Dialect) -> str:
    """What a turn said after the last answer that its messages hold."""
    for text in (text for message in messages for text in dialect.texts(message) if text):
        said = said.split(text, 1)[-1]
    return said.strip()


def _is_note(call: PastCall) -> bool:
    return call.kind == STEP and call.name == NOTE and call.key is None


def _is_node_that_began(call: PastCall) -> bool:
    """Whether this is a graph's node that has started. A node's key begins with a list."""
    is_node = isinstance(call.key, list) and call.key and isinstance(call.key[0], list)
    return bool(is_node) and call.kind == EFFECT and call.status != "not_started"


def is_tool(call: PastCall) -> bool:
    """Whether this is a tool call, whose key is the id that the model gave it."""
    return call.kind in (STEP, EFFECT) and isinstance(call.key, str)


def _open_calls(messages: list[Json], dialect: Dialect) -> dict[str, str]:
    calls: dict[str, str] = {}
    for message in messages:
        calls.update(dialect.calls(message))
        for id in dialect.results(message):
            calls.pop(id, None)
    return calls


def _outcome(call: PastCall | None) -> tuple[Json, bool]:
    if call is None or call.status == "not_started":
        return NOT_STARTED, False
    if call.status == "unknown":
        return UNKNOWN, False
    if call.status == "done":
        return call.value, True
    return f"It failed: {call.error or 'the error had no message.'}", False


def edits_of(note: Payload, sources: Mapping[str, Json]) -> list[Payload]:
    """A note's edits, with the values that it copies put in."""
    for (*path, last), source, inside in note["copies"]:
        value = reduce(getitem, inside, sources[source]) if source in sources else _NO_LONGER_KEPT
        reduce(getitem, path, note["edits"])[last] = value
    return list(note["edits"])
