"""A conversation's messages, kept in the records of its turns.

A turn writes *notes*, each a step whose result says how the list of messages has changed. Notes
survive a cancel and a failure, as `turn.state` does not. A note holds no long value that the turn
has on record already, such as an input or a model's answer: it says where to copy it from.

    {"edits":  [edit, ...], as `message_edits` has them,
     "copies": [[path in the edits, digest of a recorded value, path in that value], ...],
     "heard":  how many of the turn's inputs the messages hold,
     "from":   the first turn of the history that it edits, unless it only adds to the end,
     "rewound": the ranges of turns that this history lacks and whose state was kept, if any}

An edit of the message that stands for the turns before that one is marked as `"preface"`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from itertools import dropwhile
from operator import getitem
from typing import Protocol, TypeAlias

from pydantic_core import to_json

from tenure.integrations.content import Content, content_of, encodings_of
from tenure.integrations.message_edits import KEEP_ALL, count_of_last, edited, is_new, keeps_start
from tenure.integrations.outages import says_too_long
from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import APPROVAL, EFFECT, QUESTION, STEP
from tenure.kernel.results import PastCall, PastTurn, text_of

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

Rewinds: TypeAlias = list[tuple[list[PastTurn], int, list[PastTurn]]]
"""A turn of the history and the rewound turns that follow it, up to each rewind in turn.

Each has the turns that ran, the number of the turn that the session then went back to, and that
turn as it had failed, if this rewind took away its retry.
"""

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


def recall(turns: list[PastTurn], rewinds: Mapping[int, Rewinds], dialect: Dialect) -> list[Json]:
    """The messages of finished turns. Every tool call in them has its result."""
    first = turns[0].number if turns else 0
    return without_orphans(extended([], turns, rewinds, dialect, first, []), [], dialect)


def extended(
    messages: list[Json],
    turns: list[PastTurn],
    rewinds: Mapping[int, Rewinds],
    dialect: Dialect,
    first: int,
    preface: list[Json],
) -> list[Json]:
    """The messages after more turns. It may change the list that it is given.

    They begin with the `preface`, and then the turn with the number `first`.
    """
    reader = _NoteReader(first, preface)
    for turn in turns:
        if turn.number in rewinds:
            messages = _after_rewinds(rewinds[turn.number], messages, dialect, reader)
        else:
            messages = _after_turn(turn, messages, dialect, reader)
    return messages


def _after_turn(
    turn: PastTurn, messages: list[Json], dialect: Dialect, reader: _NoteReader
) -> list[Json]:
    messages += rewind_notice(turn.number, turn.kept_effects, dialect)
    kept = None if turn.retried else _to_recall(turn)
    return _after(*kept, messages, dialect, reader) if kept else messages


def _after_rewinds(
    rewinds: Rewinds, messages: list[Json], dialect: Dialect, reader: _NoteReader
) -> list[Json]:
    """The messages after a turn, as the rewound turns that follow it have edited them.

    Their edits are taken back if they part a call from its result.
    """
    targets = {after for _, after, _ in rewinds}
    saved: dict[int, tuple[list[Json], int, dict[int, int]]] = {}

    def mark(number: int) -> None:
        reader.ends = reader.ends | {number: len(messages)}
        saved[number] = messages[:], reader.ahead, reader.ends

    for turns, after, failed in rewinds:
        for turn in turns:
            messages = _after_turn(turn, messages, dialect, reader)
            if turn.number in targets:
                mark(turn.number)
        messages, before = messages[: reader.ends[after]], saved[after][0]
        if messages != before:
            messages = _without_new_calls(messages, before, dialect)
            reader.ends = {number: min(end, len(messages)) for number, end in reader.ends.items()}
            if not _unpaired(messages, dialect) <= _unpaired(before, dialect):
                messages, reader.ahead, reader.ends = saved[after]
        for turn in failed:  # Its retry has made its edits already.
            messages += _own_messages(turn, dialect)
        mark(after)
    reader.ends = {}
    return messages


def _without_new_calls(messages: list[Json], before: list[Json], dialect: Dialect) -> list[Json]:
    """Drops a rewound turn's calls, which an edit that ran on into them has left at the end."""
    known = {id for message in before for id, _ in dialect.calls(message)}

    def is_new_call(message: Json) -> bool:
        return not known >= {*dict(dialect.calls(message)), *dialect.results(message)}

    return [*dropwhile(is_new_call, reversed(messages))][::-1]


def _own_messages(turn: PastTurn, dialect: Dialect) -> list[Json]:
    reader = _NoteReader(turn.number, [])
    reader.ends = {0: 0}
    return _after_turn(replace(turn, kept_effects=[]), [], dialect, reader)[reader.ends[0] :]


class _NoteReader:
    """Applies notes to a history that may begin with another turn than theirs did."""

    def __init__(self, first: int, preface: list[Json]) -> None:
        self._first, self._preface = first, preface
        self.ahead = len(preface)
        """How many messages come ahead of the turns that are left out, and have no position."""
        self.ends: dict[int, int] = {}
        """Where the messages end of each turn that a rewind goes back to. Edits move that place."""

    def apply(
        self, messages: list[Json], edits: list[Payload], note: Payload, *, has_input: bool = False
    ) -> list[Json]:
        if edits[:1] == [KEEP_ALL]:
            return edited(messages, edits)
        first, size = note.get("from", 1), len(messages)
        if first != self._first:
            edits = [_without_preface(edit) if "preface" in edit else edit for edit in edits]
        messages = (edited if first >= self._first else self._edited_rest)(messages, edits)
        self.ends = {
            number: max(0, len(messages) - count_of_last(edits, size - end, has_input=has_input))
            for number, end in self.ends.items()
        }
        return messages

    def _edited_rest(self, messages: list[Json], edits: list[Payload]) -> list[Json]:
        """Applies the edits of a history that began earlier than this one does."""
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
            edits, has_input = edits_of(call.value, sources), call.value["heard"] > heard
            messages = reader.apply(messages, edits, call.value, has_input=has_input)
            heard = call.value["heard"]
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
    ahead, ends, changed = reader.ahead, reader.ends, messages[:]
    for note in notes:
        changed = reader.apply(changed, note["edits"], note)
    is_paired = _unpaired(changed, dialect) <= _unpaired(messages, dialect)
    if not is_paired or _open_calls(changed, dialect) != _open_calls(messages, dialect):
        reader.ahead, reader.ends = ahead, ends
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


def editing_notes(turn: PastTurn) -> list[Payload]:
    """The turn's notes that do more than add messages to the end."""
    notes = (call.value for call in turn.calls if _is_note(call) and call.status == "done")
    return [note for note in notes if note["edits"][:1] != [KEEP_ALL]]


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
