"""The simulator's faults, with prunes that land late and blobs that go missing for a while."""

from collections import Counter, defaultdict
from contextlib import suppress
from random import Random
from types import SimpleNamespace

import pytest

from tenure.journal import codec
from tenure.journal.maintenance import pruning
from tenure.journal.verify import verify
from tenure.kernel.errors import MissingBlob
from tenure.testing import scripted
from tenure.testing.recorder import Violation
from tenure.turn.calls import history
from tests.simulation.world import World

SEEDS = 80


class Keeping:
    """Its prunes land some time after they were worked out, and can be undone."""

    def __init__(self, world):
        self._world, self._undo = world, []

    def read_by_all(self, key):
        return None

    def prune(self, *arguments):
        self._world._later(self._world.random.random() * 0.3, self._land, *arguments)
        return True

    def _land(self, key, old, snapshot, rows, unless):
        kept, (after, types) = self._world.database.sessions[key], unless
        overtaken = any(seq > after and each.type in types for seq, each in kept.events.items())
        if overtaken or kept.events.get(old.seq) != old:
            self._world.faults["prune refused"] += 1
            return
        self._world.faults["prune"] += 1
        gone = {row: kept.rows.pop(row) for row in rows if row in kept.rows}
        self._undo.append((key, {s: v for s, v in kept.events.items() if s <= old.seq}, gone))
        kept.events = {old.seq: snapshot} | {s: v for s, v in kept.events.items() if s > old.seq}
        if kept.checkpoint and kept.checkpoint.seq < old.seq:
            kept.checkpoint = None

    def undo(self):
        for key, events, rows in reversed(self._undo):
            kept = self._world.database.sessions[key]
            kept.events, kept.rows = dict(sorted((kept.events | events).items())), rows | kept.rows


class Decaying(World):
    def __init__(self, seed):
        super().__init__(seed)
        self._sessions, self._acts_left = ["s1"], 8
        self.histories, self._keeping = defaultdict(list), Keeping(self)
        self._mounted_at, get = 0.0, self.blobs.get
        self.blobs.get = lambda *at: get(*at) if self.timeline.now >= self._mounted_at else None
        self.blobs.delete = lambda key, names: None
        self.outside.call_later(0.1, self._decay)

    def _decay(self):
        if self._calm_since is not None:
            return
        if self.random.random() < 0.1:
            self._mounted_at = self.timeline.now + self.random.choice([0.1, 1.5])
            self._later(1.5, lambda: None)
        pruner = pruning.Pruner(self.reader.store, self.blobs, self._keeping, None)
        for key in self.reader.every_key():
            with suppress(MissingBlob):
                pruner.prune(key, float("inf"))
        self.faults["prune deferred"] += pruner.deferred
        self.outside.call_later(self.random.choice([0.02, 0.3, 1.0]), self._decay)

    def _judge(self):
        violations = [
            Violation("derived tables equal a replay", key.id, problem.detail)
            for key in self.reader.every_key()
            for problem in verify(self.reader.store, self.blobs, key)
        ]
        for (session, turn, _), seen in self.histories.items():
            if any(each != seen[0] for each in seen):
                violations.append(Violation("one history", session, f"Turn {turn} read {seen}."))
        self._keeping.undo()
        return violations + super()._judge()


@pytest.fixture
def play(monkeypatch):
    """Runs a seed, with an agent that reads its history and then waits."""
    running = SimpleNamespace(world=None)

    async def read_and_wait(player, what):
        turn, last = player._turn, Random(what).choice([None, 1, 2])
        past = await turn.history(last, calls=True)
        # Only what an attempt goes on from counts, so a fenced one is stopped first.
        await player.step(what)
        running.world.histories[turn.session_id, turn.number, last].append(past)
        await player.sleep(what)

    async def pause(*arguments, pause=history._pause):
        running.world.faults["history unreadable"] += 1
        await pause(*arguments)

    def play(seed):
        world = running.world = Decaying(seed)
        return world.run(), world.faults

    monkeypatch.setattr(codec, "INLINE_MAX", 150)
    monkeypatch.setattr(history, "_pause", pause)
    monkeypatch.setattr(scripted._ScriptLines, "history", read_and_wait)
    monkeypatch.setattr(scripted, "_WEIGHTS", {"history": 4, "effect": 1, "uncertain": 1})
    return play


def test_a_turn_reads_one_history_and_no_other_invariant_breaks(play):
    seen = Counter()
    for seed in range(SEEDS):
        violations, faults = play(seed)
        assert not violations, f"Seed {seed}"
        seen += faults
    assert {"prune", "prune refused", "prune deferred", "history unreadable"} <= set(seen)


def test_a_prune_that_ignores_open_turns_is_found(play, monkeypatch):
    monkeypatch.setattr(pruning, "_depth_of_open_turn", lambda session: 0)
    broken = (violation[0] for seed in range(SEEDS) for violation in play(seed)[0])
    assert "one history" in broken
