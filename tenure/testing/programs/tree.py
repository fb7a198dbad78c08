"""A program as data: a tree of nodes. `interpreter` gives each kind of node its meaning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenure.kernel.events import Json, Payload


class AstNode(NamedTuple):
    """One construct of a program, such as a step, a race or a deadline."""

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
