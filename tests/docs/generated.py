"""The parts of the docs, and the types of the settings' keywords, that come from the code.

`python -m tests.docs.generated` rewrites them.
"""

import ast
import inspect
import json
import re
from dataclasses import fields
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import get_args

from tenure.host import setting_kinds
from tenure.host.settings import DESCRIPTIONS, Settings, shown_default
from tenure.kernel import commands, effect_states, events
from tenure.kernel.states import IDLE, MOVES
from tenure.turn import port

DOCS = Path(__file__).parents[2] / "docs"
EVENT_SECTIONS = (
    "Sessions and inputs",
    "Schedules",
    "Turns",
    "Recorded calls",
    "Recovery",
    "Tools",
)
SHARED_FIELDS = {
    events.CallSpec: "[spec](#the-spec-of-a-call)",
    events.CallOutcome: "[outcome](#the-outcome-of-a-call)",
}


def state_diagram():
    moves = [f"{source} --> {target}" for source, targets in MOVES.items() for target in targets]
    return "\n    ".join(["stateDiagram-v2", f"[*] --> {IDLE}", *moves]) + "\n"


def effect_diagram():
    moves = [
        f"{'[*]' if source == effect_states.NEW else source} --> {target}: {trigger}"
        for source, targets in effect_states.MOVES.items()
        for trigger, target in targets.items()
    ]
    return "\n    ".join(["stateDiagram-v2", *moves]) + "\n"


def one_line(text):
    return " ".join(text.split())


def stored_names(kind):
    return dict(zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True))


def event_rows(section):
    """A row for each type under a heading in the source. Shared fields are named as a group."""
    source = inspect.getsource(events).split(f"# ---- {section} ----")[1].split("# ----")[0]
    rows = ""
    for name in re.findall(r"^class (\w+)", source, re.MULTILINE):
        kind = getattr(events, name)
        if kind in events.TYPES.values():
            groups = [base for base in SHARED_FIELDS if issubclass(kind, base)]
            shared = stored_names(groups[-1]).values() if groups else ()
            own = [f"`{field}`" for field in stored_names(kind).values() if field not in shared]
            fields = ", ".join([*map(SHARED_FIELDS.get, groups), *own])
            rows += f"| `{kind.TYPE}` | {fields} | {one_line(kind.__doc__)} |\n"
    return rows


def field_rows(kind):
    """A row for each field that the type declares, from the docstring under the field."""
    body = ast.parse(inspect.getsource(kind)).body[0].body
    return "".join(
        f"| `{stored_names(kind)[field.target.id]}` | {one_line(text.value.value)} |\n"
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign)
    )


def settings_rows():
    def shown(key):
        return shown_default(key) and f"`{shown_default(key)}`"

    return "".join(f"| `{key}` | {shown(key)} | {text} |\n" for key, text in DESCRIPTIONS.items())


def message_rows():
    """What an attempt sends: its commands, and the port's own messages."""
    own = [kind for kind in get_args(port.Message) if kind.__module__ == port.__name__]
    sent = [
        *get_args(commands.AttemptCommand),
        commands.EffectEnded,
        commands.Note,
        commands.Resume,
    ]
    rows = ""
    for kind in [*sent, *own]:
        fields = ", ".join(f"`{name}`" for name in inspect.signature(kind).parameters)
        meaning = one_line(re.sub(r"^ *- ", "", kind.__doc__, flags=re.MULTILINE))
        rows += f"| `{kind.__name__}` | {fields} | {meaning} |\n"
    return rows


KEYWORD_TYPES = {
    "Path": "str | PathLike[str]",
    "tuple[str, ...]": "Sequence[str]",
}


def setting_keywords():
    def hint(field):
        kind, written = field.metadata["kind"], field.type.removesuffix(" | None")
        if choices := kind.get("schema", {}).get("expected"):
            return f"{'Policy | ' * (field.name == 'policy')}Literal{json.dumps(choices)}"
        if kind is setting_kinds.BYTES:
            return "int | str"
        return KEYWORD_TYPES.get(written, written)

    return "".join(f"    {field.name}: {hint(field)} | None\n" for field in fields(Settings))


def diagram_under(heading):
    return rf"(?s)(# {heading}\n.*?```mermaid\n)[^`]*"


def rows_under(heading):
    return rf"(?s)(# {heading}\n.*?\|---\|\n)(?:\|[^\n]*\n)*"


PARTS = {
    "explanation/architecture.md": {
        diagram_under("States"): state_diagram,
        diagram_under("The life of an effect"): effect_diagram,
    },
    "reference/events.md": {
        **{rows_under(section): partial(event_rows, section) for section in EVENT_SECTIONS},
        rows_under("The spec of a call"): partial(field_rows, events.CallSpec),
        rows_under("The outcome of a call"): partial(field_rows, events.CallOutcome),
    },
    "reference/worker-protocol.md": {rows_under("Messages"): message_rows},
    "reference/settings.md": {rows_under("Settings"): settings_rows},
    "../tenure/host/setting_keywords.py": {r'(?s)(not given."""\n\n).*': setting_keywords},
}
"""For each page, its generated parts. A part follows the first group of its pattern."""


def current(page):
    text = (DOCS / page).read_text()
    for place, generate in PARTS[page].items():
        found = re.search(place, text)
        assert found, f"{page} has lost the place for a generated part"
        text = text[: found.end(1)] + generate() + text[found.end() :]
    return text


if __name__ == "__main__":
    for page in PARTS:
        (DOCS / page).write_text(current(page))
