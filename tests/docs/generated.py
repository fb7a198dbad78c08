"""The parts of the docs that come from the code. `python -m tests.docs.generated` rewrites them."""

import re
from pathlib import Path

from tenure.host.settings import DESCRIPTIONS, shown_default
from tenure.kernel.states import IDLE, MOVES

DOCS = Path(__file__).parents[2] / "docs"


def state_diagram():
    moves = [f"{source} --> {target}" for source, targets in MOVES.items() for target in targets]
    return "\n    ".join(["stateDiagram-v2", f"[*] --> {IDLE}", *moves]) + "\n"


def settings_rows():
    def shown(key):
        return shown_default(key) and f"`{shown_default(key)}`"

    return "".join(f"| `{key}` | {shown(key)} | {text} |\n" for key, text in DESCRIPTIONS.items())


PARTS = {
    "explanation/architecture.md": (r"(?<=```mermaid\n)[^`]*", state_diagram),
    "reference/settings.md": (r"(?<=\|---\|\n)(\|.*\n)*", settings_rows),
}


def current(page):
    place, generate = PARTS[page]
    text, found = re.subn(place, lambda _: generate(), (DOCS / page).read_text(), count=1)
    assert found, f"{page} has lost the place for its generated part"
    return text


if __name__ == "__main__":
    for page in PARTS:
        (DOCS / page).write_text(current(page))
