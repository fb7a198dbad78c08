"""Fails if a package defines more public classes than allowed: PACKAGE LIMIT."""

import ast
import sys
from pathlib import Path

package, limit = Path(sys.argv[1]), int(sys.argv[2])
count = sum(
    isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    for path in package.rglob("*.py")
    for node in ast.parse(path.read_bytes()).body
)
print(f"{count} public types, of at most {limit}")
sys.exit(count > limit)
