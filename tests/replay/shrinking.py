"""Makes smaller programs from a failing one."""

from collections.abc import Iterator, Sequence

from tenure.testing.programs.tree import AstNode

_OPTIONAL = (
    *("sync", "slow", "keyed", "writes", "idempotent", "reconcile", "fails", "form"),
    *("again", "timeout", "blank", "unnamed"),
)
"""The options that any program can do without and still be a valid one."""


def simplifications(node: AstNode) -> Iterator[AstNode]:
    """Each tree that lacks one node, one level or one option of this one. Large cuts come first."""
    for block in _shorter(node.body):
        yield node._replace(body=block)
    for block in _shorter(node.then):
        yield node._replace(then=block)
    for option in _OPTIONAL:
        if node.options.get(option):
            yield node._replace(options={k: v for k, v in node.options.items() if k != option})


def _shorter(block: Sequence[AstNode]) -> Iterator[list[AstNode]]:
    for at, node in enumerate(block):
        if node.kind != "branch" or len(block) > 2:
            yield [*block[:at], *block[at + 1 :]]
    for at, node in enumerate(block):
        for inner in _enclosed(node):
            yield [*block[:at], *inner, *block[at + 1 :]]
    for at, node in enumerate(block):
        for simpler in simplifications(node):
            yield [*block[:at], simpler, *block[at + 1 :]]


def _enclosed(node: AstNode) -> list[Sequence[AstNode]]:
    """The blocks that can stand in for the node. What is retried cannot do without its retry."""
    if node.kind in ("branch", "regroup") or node.options.get("retries") or not node.body:
        return []
    if node.body[0].kind == "branch":
        return [[*branch.body, *branch.then] for branch in node.body]
    return [node.body]
