"""Shows a program as the Python that it stands for. A number names a node's place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from textwrap import dedent

from tenure.testing.programs.tree import AstNode

_TEMPLATES = {
    "program": "async def agent(turn):\n    BODY",
    "branch": "task:\n    BODY",
    "step": "await turn.step({name!r}, {passed})\n    BODY",
    "effect": "await turn.effect({name!r}, {passed})",
    "approval": "if await turn.approve({name!r}, preview={place}):\n    BODY",
    "sleep": "await turn.sleep({seconds})",
    "receive": "await turn.receive({place}, timeout={patience})",
    "child": "await turn.child(agent, {place}):\n    BODY",
    "overdue": "await asyncio.wait_for(turn.approve('pay', preview={place}), {seconds})",
    "changed": "if VERSION == {only_in}: await turn.step('extra {place}', lambda: job{place}())",
    "drift": "await settle(VERSION)",
    "write": "write(turn.state)",
    "read": "decide(turn.state)",
    "draw": "decide(turn.{what}())",
    "io": "await real_io()",
    "heartbeat": "with heartbeat():\n    BODY",
    "hold": """
        try:
            await turn.effect('pay', hold{place}.perform)
            BODY
        finally:
            async with turn.cleanup():
                await turn.effect('pay', release{place}.perform)""",
    "deadline": "try:\n    with {how}({seconds}):\n        BODY\nexcept TimeoutError:\n    THEN",
    "together": "async with {how}:\n    BODY",
    "race": "async with wait(FIRST_COMPLETED):\n    BODY",
    "as_completed": "async with as_completed:\n    BODY",
    "lock": "async with gather, Semaphore({permits}) as lock:\n    BODY",
    "queue": "async with gather, Queue({size}) as queue:\n    BODY",
    "cancel": "async with first_cancelled_when_second_ends:\n    BODY",
    "regroup": "for _ in range(2):\n    async with TaskGroup, unfinished_tasks_only:\n        BODY",
}
_THEN = {
    "race": "if it wins:",
    "as_completed": "when its turn comes:",
    "lock": "async with lock:",
    "queue": "queue.put, and in the worker that gets it:",
}
_PASSED = {
    "lambda": "lambda: perform(job{})",
    "method": "job{}.perform",
    "object": "perform, job{}",
    "partial": "partial(perform, job{})",
    "partial data": "partial(perform, {})",
    "data": "perform, {}",
}


def show(tree: AstNode) -> str:
    return "\n".join(_lines(tree, ""))


def _lines(node: AstNode, parent: str) -> Iterator[str]:
    """The options that the node's template does not show follow its first line, as a comment."""
    template = dedent(_TEMPLATES[node.kind]).strip()
    if node.kind == "branch":
        template += f"\n    {_THEN.get(parent)}\n        THEN" * bool(node.then)
    elif node.kind == "step" and not node.body:
        template = template.removesuffix("\n    BODY")
    passed = _PASSED[node.options.get("form", "data")].format(node.place)
    first, *rest = template.format(place=node.place, passed=passed, **node.options).splitlines()
    unshown = [
        name if value is True else f"{name}={value}"
        for name, value in node.options.items()
        if name != "form" and f"{{{name}" not in template and value
    ]
    yield f"{first}  # {', '.join([node.place, *unshown])}"
    for line in rest:
        word = line.lstrip()
        if word in ("BODY", "THEN"):
            block = _block(node.body if word == "BODY" else node.then, node.kind)
            yield from (line.removesuffix(word) + inner for inner in block)
        else:
            yield line


def _block(nodes: Sequence[AstNode], parent: str) -> list[str]:
    return [line for node in nodes for line in _lines(node, parent)] or ["pass"]
