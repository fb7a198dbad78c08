"""Statements kept in a `.sql` file, each under a line `-- name: ...`."""

from __future__ import annotations

import re
from pathlib import Path


def named_statements(path: Path) -> dict[str, str]:
    _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text(encoding="utf-8"), flags=re.M)
    return {name: sql.strip() for name, sql in zip(parts[::2], parts[1::2], strict=True)}
