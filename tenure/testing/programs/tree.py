"""A program as data: a tree of nodes. `text` shows the Python that each kind stands for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenure.kernel.events import Json, Payload

_OPTIONAL = (
    *("sync", "slow", "keyed", "writes", "idempotent", "reconcile", "fails", "form"),
    *("again", "timeout", "blank", "unnamed"),
)
"""The options that any program can do without and still be a valid one."""


class AstNode(NamedTuple):
    kind: str
    place: str
    """Names the node within its program."""
    options: Payload
    body: Sequence[AstNode] = ()
    """What it encloses. For a concurrent node these are its branches."""
    then: Sequence[AstNode] = ()
    """What follows from a decision, as when a branch wins or a deadline passes."""

    def walk(self) -> Iterator[AstNode]:
        yield self
        for node in (*self.body, *self.then):
            yield from node.walk()

    def has(self, option: str) -> bool:
        """Whether this node, or any in it, has the option."""
        return any(node.options.get(option) for node in self.walk())

    @classmethod
    def load(cls, data: Json) -> AstNode:
        """From what JSON makes of a node."""
        kind, place, options, body, then = data
        return cls(kind, place, options, [*map(cls.load, body)], [*map(cls.load, then)])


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
