"""What `tenure ext init` writes."""

import re
from pathlib import Path

from tenure.extensions.manifest import MANIFEST, NAME_PATTERN
from tenure.kernel.errors import Conflict, InvalidArgument

_MANIFEST = """\
name = "{name}"
version = "0.1.0"
description = "Greets people."
run = ["python", "main.py"]

[environment]
requirements = []  # for example ["httpx>=0.28"]; installed from wheels on first use

[commands.greet]
help = "Greet someone by name."
kind = "read"  # or "idempotent", or "effect" if it must never be repeated on a guess
input.name = {{ type = "string", description = "Who to greet." }}
output = {{ type = "string" }}
"""

_PROGRAM = """\
from tenure.extensions.author import command, serve


@command
def greet(name: str) -> str:
    return f"Hello, {name}!"


if __name__ == "__main__":
    serve()
"""


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidArgument(
            f"{name!r} cannot name an extension.",
            "Use up to 40 lower-case letters, digits, - and _, starting with a letter.",
        )


def create(folder: Path) -> None:
    name = folder.resolve().name
    check_name(name)
    files = {folder / MANIFEST: _MANIFEST.format(name=name), folder / "main.py": _PROGRAM}
    for path in files:
        if path.exists():
            raise Conflict(f"{path} already exists.", "Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text)
