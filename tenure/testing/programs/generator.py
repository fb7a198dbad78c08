"""Makes a random program from a seed. It writes only code that the rules of replay allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from itertools import count
from random import Random
from typing import NamedTuple

from tenure.kernel.events import Json
from tenure.testing.programs.tree import AstNode

NAMES = ("pay", "ship")
"""Calls share these names, so that they look alike."""
FOREVER = 3600.0

_FORMS = {"lambda": 4, "method": 3, "object": 2, "partial": 1, "partial data": 1, "data": 2}
_SECONDS = (0.002, 0.01, 0.03, 0.08)
_AN_INSTANT = 2e-6
"""A timeout this short is often up before its block is entered."""
_SCENARIOS = {"plain": 12, "failure": 3, "interrupt": 3, "deploy": 2, "drift": 1}
"""What happens to a program, besides restarts. They exclude each other: after a clean-up has
released something, say, a retry must not go on with the work that needed it."""


class _Context(NamedTuple):
    """What the code around a node allows it to be."""

    depth: int = 0
    alone: bool = True
    """No other task of this call or turn is running, and no deadline is set."""
    loose: bool = False
    """Real I/O or a step's next try may reorder its tasks, so nothing may depend on their order."""
    awaited: bool = True
    """The agent never gives up on it, and an exception from it ends the turn at once."""
    in_step: bool = False

    def deeper(self, **changes: bool) -> _Context:
        return self._replace(depth=self.depth + 1, **changes)


def generate(seed: int | str, *, anyio: bool = True) -> AstNode:
    """The same seed always gives the same program. It may use anyio, unless that is ruled out."""
    return _Generator(Random(seed), anyio).program()


class _Generator:
    def __init__(self, random: Random, anyio: bool) -> None:
        self._random, self._anyio, self._places = random, anyio, count(1)
        self._scenario = self._pick(_SCENARIOS)
        self._nodes_left = random.choice([4, 7, 10, 14])
        self._fatal_left = self._scenario == "failure"
        # Each program leans on a few constructs and forms, so that rare pairs meet often enough.
        self._bias: dict[str, float] = defaultdict(lambda: random.choice([0.3, 1, 3]))
        self._forms = {form: weight * random.random() ** 3 for form, weight in _FORMS.items()}
        self._names = NAMES[: random.choice([1, 1, 2])]
        self._stateful = self._chance(0.5)
        self._steady = self._scenario not in ("deploy", "drift")
        """Without a step, code runs on sooner. So it may see another time, or fewer late writes."""

    def program(self) -> AstNode:
        top = _Context()
        body = [self._construct(top)]
        while self._nodes_left > 0 and self._chance(0.7):
            body.insert(self._random.randint(0, len(body)), self._node(top))
        extra = None
        if self._fatal_left:
            extra = self._fatal(top)
        elif self._scenario == "drift":
            extra = self._drift()
        elif self._scenario == "deploy":
            extra = self._changed(top)
        if extra:
            body.insert(self._random.randint(0, len(body)), extra)
        if self._scenario == "interrupt" and self._chance(0.7):
            body = [self._make("hold", body, stuck=self._chance(0.5))]
        if self._stateful and self._steady:
            body.append(self._make("read"))
        return AstNode(
            "program", "0", {"scenario": self._scenario, "blank": self._chance(0.3)}, body
        )

    # ---- Choosing ----

    def _block(self, context: _Context, least: int = 1) -> list[AstNode]:
        length = self._random.choice([least, least, 1, 2] if self._nodes_left > 0 else [least])
        return [self._node(context) for _ in range(length)]

    def _node(self, context: _Context) -> AstNode:
        if self._nodes_left > 1 and context.depth < 3 and self._chance(0.35):
            return self._construct(context)
        ordered = not context.loose
        unordered = context.alone or context.loose
        return self._choose(
            context,
            {
                self._step: 3,
                self._effect: 6,
                self._approval: 3,
                self._sleep: 1.5,
                self._receive: 1.5 * (not context.in_step),
                self._tally: 1.5 * self._stateful,
                self._assign: 0.7 * (self._stateful and ordered),
                self._read: 2
                * (self._stateful and self._steady and ordered and not context.in_step),
                self._now: 0.7 * (ordered and self._steady),
                self._draw: 1 * ordered,
                self._io: 1 * unordered,
                self._changed: 3 * (unordered and self._scenario == "deploy"),
                self._fatal: 3 * (context.awaited and self._fatal_left),
            },
        )

    def _construct(self, context: _Context) -> AstNode:
        ordered = not context.loose
        return self._choose(
            context,
            {
                self._together: 7,
                self._nested: 2,
                self._retried: 1.5,
                self._child: 1,
                self._heartbeat: 0.3,
                self._race: 3 * ordered,
                self._as_completed: 1.5 * ordered,
                self._lock: 2 * ordered,
                self._queue: 1 * ordered,
                self._deadline: 5 * ordered,
                self._cancel: 1 * ordered,
                self._regroup: 1 * ordered,
                self._hold: 3 * (context.awaited and self._scenario == "interrupt"),
            },
        )

    def _choose(
        self, context: _Context, makers: dict[Callable[[_Context], AstNode], float]
    ) -> AstNode:
        weights = [weight * self._bias[maker.__name__] for maker, weight in makers.items()]
        return self._random.choices(list(makers), weights)[0](context)

    # ---- Recorded calls ----

    def _step(self, context: _Context) -> AstNode:
        node = self._call("step", context)
        if self._chance(0.1):
            node.options.update(fails="refused", tries=self._random.choice([1, 2]))
        return node

    def _effect(self, context: _Context) -> AstNode:
        node = self._call("effect", context)
        node.options.update(idempotent=self._chance(0.25), reconcile=self._chance(0.15))
        if self._chance(0.2):
            fails = self._pick({"not done": 2, "refused": 1, "lost": 3, "uncertain": 1})
            node.options.update(fails=fails, tries=self._random.choice([1, 2, 2]))
        return node

    def _call(self, kind: str, context: _Context) -> AstNode:
        writes = {"": 2, "tally": 3, "assign": 0 if context.loose else 0.5}
        return self._make(
            kind,
            name=self._random.choice(self._names),
            form=self._pick(self._forms),
            keyed=self._chance(0.12),
            sync=self._chance(0.2),
            slow=self._random.choice([0, 0, 0.01, 0.04]),
            writes=self._stateful and self._pick(writes),
            limited=self._chance(0.4),
        )

    def _approval(self, context: _Context) -> AstNode:
        body = [self._effect(context)] if self._chance(0.7) else self._block(context, 0)
        says, unnamed = self._pick({"yes": 3, "no": 1}), not context.loose and self._chance(0.15)
        name = self._random.choice(self._names)
        return self._make("approval", body, name=name, says=says, unnamed=unnamed)

    def _sleep(self, context: _Context) -> AstNode:
        return self._make("sleep", seconds=self._random.choice(_SECONDS))

    def _receive(self, context: _Context) -> AstNode:
        """Without `patience`, the program sends the signal itself. With it, a caller may."""
        return self._make("receive", patience=self._random.choice((None, None, *_SECONDS[1:])))

    def _nested(self, context: _Context) -> AstNode:
        inside = context.deeper(in_step=True, alone=not context.loose)
        node = self._call("step", context)._replace(body=self._block(inside))
        node.options.update(sync=False)
        return node

    def _retried(self, context: _Context) -> AstNode:
        """A step that is tried again, after a failure of its own or of a call in it."""
        inside = context.deeper(in_step=True, loose=True, awaited=False)
        node, body = self._call("step", inside), self._block(inside)
        node.options.update(sync=False, retries=2)
        if self._chance(0.5):
            node.options.update(fails="refused")
        elif self._chance(0.6):
            body.append(self._failing(inside))
        else:
            blocks = [self._block(inside.deeper()), [self._failing(inside)]]
            branches = [self._make("branch", block) for block in blocks]
            body.append(self._make("together", branches, how="TaskGroup", loose=True))
        return node._replace(body=body)

    def _child(self, context: _Context) -> AstNode:
        inside = _Context(context.depth + 1, awaited=context.awaited)
        return self._make("child", self._block(inside), keyed=self._chance(0.2))

    def _failing(self, context: _Context) -> AstNode:
        """A call whose first run raises, with no `except` of its own."""
        node = self._call(self._pick({"step": 1, "effect": 2}), context)
        if node.kind == "step":
            node.options.update(fails="refused")
        else:
            fails = self._pick({"not done": 2, "refused": 1, "lost": 2})
            node.options.update(fails=fails, idempotent=self._chance(0.4))
        return node

    def _fatal(self, context: _Context) -> AstNode:
        """A node that fails the turn once. A retry gets past it."""
        self._fatal_left = False
        if not context.loose and self._chance(0.25):
            return self._make("overdue", seconds=self._random.choice(_SECONDS), fatal=True)
        node = self._failing(context)
        node.options.update(fatal=True)
        return node

    def _hold(self, context: _Context) -> AstNode:
        return self._make("hold", self._block(context.deeper()))

    # ---- Changes of code ----

    def _changed(self, context: _Context) -> AstNode:
        return self._make("changed", only_in=self._random.choice([0, 1]))

    def _drift(self) -> AstNode:
        return self._make("drift", how=self._pick({"unasked": 1, "renamed": 1, "reworded": 1}))

    # ---- Plain code ----

    def _tally(self, context: _Context) -> AstNode:
        return self._make("write", writes="tally")

    def _assign(self, context: _Context) -> AstNode:
        return self._make("write", writes="assign")

    def _read(self, context: _Context) -> AstNode:
        return self._make("read")

    def _now(self, context: _Context) -> AstNode:
        return self._make("draw", what="now")

    def _draw(self, context: _Context) -> AstNode:
        return self._make("draw", what=self._random.choice(["random", "uuid"]))

    def _io(self, context: _Context) -> AstNode:
        return self._make("io", thread=self._chance(0.3))

    def _heartbeat(self, context: _Context) -> AstNode:
        return self._make("heartbeat", self._block(context.deeper()))

    # ---- Concurrency ----

    def _together(self, context: _Context) -> AstNode:
        how = self._pick({"gather": 3, "TaskGroup": 2, "anyio": self._anyio})
        loose = context.loose or (context.alone and self._chance(0.3))
        inside = context.deeper(alone=False, loose=loose)
        branches = []
        for _ in range(self._random.choice([2, 2, 3])):
            first = [self._io(inside)] if loose and self._chance(0.6) else []
            branches.append(self._make("branch", first + self._block(inside)))
        return self._make("together", branches, how=how, loose=loose)

    def _race(self, context: _Context) -> AstNode:
        cancels = self._chance(0.6)
        stuck = cancels and self._stuck(0.3)
        return self._make("race", self._branches(context), cancels=cancels, stuck=stuck)

    def _as_completed(self, context: _Context) -> AstNode:
        if self._scenario == "plain" and context == _Context() and self._chance(0.2):
            branches = [self._make("branch", [self._call("effect", context)]) for _ in range(3)]
            return self._make("as_completed", branches, bare=True)
        return self._make("as_completed", self._branches(context))

    def _lock(self, context: _Context) -> AstNode:
        permits = self._random.choice([1, 1, 2])
        branches = self._branches(context, permits + 1, least=0, least_then=1)
        timeout = self._chance(0.3) and self._random.choice(_SECONDS)
        return self._make("lock", branches, permits=permits, timeout=timeout)

    def _queue(self, context: _Context) -> AstNode:
        branches = self._branches(context, 3, least=0, least_then=1)
        return self._make("queue", branches, size=self._random.choice([0, 1]))

    def _cancel(self, context: _Context) -> AstNode:
        inside = context.deeper(alone=False, awaited=False)
        branches = [self._make("branch", self._block(inside)) for _ in range(2)]
        return self._make("cancel", branches, stuck=self._stuck(0.3))

    def _deadline(self, context: _Context) -> AstNode:
        inside = context.deeper(alone=False, awaited=False)
        anyio = self._anyio
        how = self._pick(
            {"timeout": 3, "wait_for": 3, "wait": 2, "fail_after": anyio, "move_on_after": anyio}
        )
        stuck, again = self._stuck(0.3), False
        if not stuck and self._chance(0.25):
            body, again = [self._repeatable(inside)], True
        elif not stuck and self._chance(0.15):
            body = [self._approval(inside)._replace(body=[])]
        else:
            body = self._block(inside, 0 if stuck else 1)
        if not stuck and not any(each.kind in ("step", "effect", "approval") for each in body):
            body.append(self._effect(inside))
        seconds = self._random.choice((_AN_INSTANT, *_SECONDS, *(() if stuck else (0.3, FOREVER))))
        then = self._block(context.deeper(), 0)
        return self._make(
            "deadline", body, then, how=how, seconds=seconds, stuck=stuck, again=again
        )

    def _regroup(self, context: _Context) -> AstNode:
        """A `TaskGroup` in a loop, which starts again those of its tasks that did not finish."""
        inside = context.deeper(alone=False, awaited=False)
        calls = [self._repeatable(inside) for _ in range(self._random.choice([1, 2]))]
        failing = self._call("step", inside)
        failing.options.update(fails="refused", writes="")
        calls.insert(self._random.randint(0, len(calls)), failing)
        return self._make("regroup", [self._make("branch", [call]) for call in calls])

    def _repeatable(self, context: _Context) -> AstNode:
        """One call, which the agent may give up on and then ask for again."""
        kind = self._pick({"effect": 5, "step": 1, "approval": 1, "child": 1})
        if kind == "approval":
            return self._make(kind, name=self._names[0], says="yes")
        if kind == "child":
            return self._make(kind, [self._call("effect", context)])
        return self._call(kind, context)

    def _branches(
        self, context: _Context, number: int = 0, least: int = 1, least_then: int = 0
    ) -> list[AstNode]:
        inside = context.deeper(alone=False, awaited=False)
        return [
            self._make("branch", self._block(inside, least), self._block(inside, least_then))
            for _ in range(number or self._random.choice([2, 2, 3]))
        ]

    def _stuck(self, chance: float) -> str:
        """A wait that does not end by itself, or none.

        A replay that has left the path fails only once its other tasks have stopped waiting.
        """
        stuck = self._scenario != "drift" and self._chance(chance)
        return self._random.choice(["approval", "sleep"]) if stuck else ""

    # ---- Chance ----

    def _make(
        self,
        kind: str,
        body: Collection[AstNode] = (),
        then: Collection[AstNode] = (),
        **options: Json,
    ) -> AstNode:
        self._nodes_left -= kind != "branch"
        return AstNode(kind, str(next(self._places)), options, [*body], [*then])

    def _pick(self, weights: Mapping[str, float]) -> str:
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _chance(self, of: float) -> bool:
        return self._random.random() < of
