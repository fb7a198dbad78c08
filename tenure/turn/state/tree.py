"""What all the containers of one turn's state share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from itertools import count
from secrets import token_urlsafe
from threading import RLock

from tenure.kernel.events import Json
from tenure.turn.state.access import _Access
from tenure.turn.state.aliases import _Aliases
from tenure.turn.state.edits import _Try
from tenure.turn.state.nodes import Name, _Node


class _Tree:
    def __init__(self, saved: Json, writer: Callable[[], Hashable | None]) -> None:
        self.writer = writer
        self.lock = RLock()
        self.clock = count(1)
        self.nodes: dict[Name, _Node] = {}
        self.stand_ins: dict[Name, _Node] = {}
        """The values that were there already, by the name of the default that was not needed."""
        self.tries: dict[Hashable, _Try] = {}
        self.running: set[_Try] = set()
        self.aliases = _Aliases(self)
        self._numbers: Counter[Name] = Counter()
        self._shared: dict[_Node, Name] = {}
        self.root = _Node(self, ("saved",), dict, None, None)
        self.root.load(saved)

    def try_of(self, token: Hashable | None) -> _Try | None:
        """A token that is not known is that of a try that began before the state was made."""
        if token is None:
            return None
        if token not in self.tries:
            self.tries[token] = _Try()
            self.running.add(self.tries[token])
            self.aliases.began(self.tries[token])
        return self.tries[token]

    def access(self, node: _Node) -> _Access:
        """The way to a node for the code that is running now."""
        if syncing := self.aliases.syncing:
            self.aliases.sync(node, None)
            return _Access(node, syncing.caller)
        caller = self.try_of(self.writer())
        self.aliases.before_access(node, caller)
        return _Access(node, caller)

    def find(self, name: Name) -> _Node | None:
        if name not in self.nodes and name[0] == "saved" and (parent := self.find(name[:-1])):
            try:
                if type(parent.saved[name[-1]]) in (dict, list):
                    return parent.open(name[-1])
            except (LookupError, TypeError):
                return None
        return self.nodes.get(name)

    def new_name(self, parent: _Node, key: str | None, author: _Try | None) -> Name:
        """The agent's are counted by place, so that its writes elsewhere cannot change them."""
        if author:
            return (token_urlsafe(9),)
        above = self._shared.get(parent, parent.name)
        place = ("agent", *above[above[0] == "agent" :], key or "")
        while (name := (*place, self._numbers[place])) in self.nodes or name in self.stand_ins:
            self._numbers[place] += 1
        return name

    def share_name(self, parent: _Node, key: str) -> None:
        """The agent's default has lost to a call's. In another run it may win, and be named."""
        found = parent.get(parent.view, key)
        if isinstance(found, _Node) and found.creator and found not in self._shared:
            self._shared[found] = name = self.new_name(parent, key, None)
            self.stand_ins[name] = found
