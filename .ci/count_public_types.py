"""Fails if a package defines more public classes than allowed: PACKAGE LIMIT.

Event payloads are counted apart. They are the stored format, which fixes their number.
"""

import ast
import sys
from pathlib import Path

package, limit = Path(sys.argv[1]), int(sys.argv[2])
bases = {
    (path, node.name): [ast.unparse(base) for base in node.bases]
    for path in package.rglob("*.py")
    for node in ast.parse(path.read_bytes()).body
    if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
}


def is_payload(path, name):
    return any(
        base == "EventData" or is_payload(path, base) for base in bases.get((path, name), ())
    )


payloads = sum(is_payload(*each) for each in bases)
count = len(bases) - payloads
print(f"{count} public types, of at most {limit}, and {payloads} types of event payloads")
sys.exit(count > limit)
