"""Random programs on `turn.state`, judged by a replay and by plain dicts and lists."""

import copy
import json
import random
from contextlib import suppress

import pytest

from tenure.kernel.errors import Conflict
from tenure.kernel.patch import patched
from tenure.turn.state import TurnState

SAVED = {"n": 1, "log": [1, {"a": []}, [2]], "d": {"n": 0.5, "d": {"a": "text"}}}
KEYS = ["n", "log", "d", "a"]


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def act(state, held, seed, plain_aliases):
    """One random read or write, which depends only on the seed and on what it finds."""
    rng = random.Random(seed)
    target = rng.choice(held) if held and rng.random() < 0.3 else state
    while rng.random() < 0.6:
        keys = KEYS if isinstance(target, dict) else range(len(target))
        key = rng.choice(keys) if keys else None
        if key in keys and (isinstance(target, list) or key in target):
            target = target[key] if isinstance(target[key], dict | list) else target
    value = rng.choice([seed % 100, "text", "text!", 0.1, None, [], {}, [{"n": 1}], {"log": [3]}])
    is_new = True
    if held and rng.random() < 0.15:
        moved = rng.choice(held)
        if not any(each == target for each in containers(moved)):
            value, is_new = moved, False
    key, verb = rng.choice(KEYS), rng.randrange(9)
    if verb == 0:
        held.append(target)
    elif isinstance(target, dict):
        change_dict(target, verb, key, value)
    else:
        change_list(target, verb, rng.randrange(len(target) or 1), value)
    if plain_aliases and verb in (1, 8) and is_new and isinstance(value, dict | list):
        held.append(value)


def change_dict(target, verb, key, value):
    if verb in (1, 8):
        target[key] = value
    elif verb == 2:
        target.setdefault(key, value)
    elif verb == 3:
        target.pop(key, None)
    elif verb in (4, 5) and isinstance(target.get(key, 0), int | float):
        target[key] = target.get(key, 0) + 1 if verb == 4 else max(target.get(key, 0), 7)
    elif verb == 6 and isinstance(target.get(key, []), list):
        target.setdefault(key, []).append(1)
    elif verb == 7 and isinstance(target.get(key), list):
        target[key] = [*target[key], 5]
    elif verb == 7 and isinstance(target.get(key), dict):
        target[key] = {**target[key], "a": 5}


def change_list(target, verb, index, value):
    if verb in (1, 8) or not target:
        target.append(value)
    elif verb == 2:
        target.insert(index, value)
    elif verb == 3:
        target.pop(index)
    elif verb == 4:
        target[index] = value
    elif verb == 5:
        target.sort(key=json.dumps)
    elif verb == 6:
        del target[::2]
    else:
        target += [1, 2]


class Run:
    def __init__(self):
        self.saved, self.writer, self.held = copy.deepcopy(SAVED), None, []
        self.state = TurnState(self.saved, lambda: self.writer)

    def act(self, writer, seed, held=None, plain_aliases=False):
        self.writer = writer
        try:
            act(self.state.mapping, self.held if held is None else held, seed, plain_aliases)
        finally:
            self.writer = None

    def start(self, token, caller):
        self.writer = caller
        self.state.check()
        self.writer = None
        self.state.begin(token)

    def apply(self, edits, pending=None, into=None):
        try:
            self.state.apply(json.loads(json.dumps(edits)), pending=pending, into=into)
        except Conflict:
            return "conflict"
        return "applied"

    def seen(self):
        return json.dumps([self.state.mapping, self.held])

    def result(self):
        result = patched(self.saved, self.state.conclude(1))
        assert json.dumps(self.saved) == json.dumps(SAVED)
        assert result == json.loads(json.dumps(self.state.mapping))
        return result


def replay(history):
    run = Run()
    for kind, what, outcome, seen in history:
        run.state.check()
        assert (run.act(None, *what) if kind == "act" else run.apply(what)) == outcome
        assert seen is None or run.seen() == seen
    return run.result()


def overlapping(seed, plain_aliases):
    rng, run, history = random.Random(seed), Run(), []
    parents, held, running, finished = {}, {}, [], []
    for step in range(60):
        move, action = rng.random(), rng.getrandbits(32)
        leaves = [token for token in running if token not in parents.values()]
        seen = run.seen if rng.random() < 0.5 else lambda: None
        if move < 0.2:
            run.state.check()
            run.act(None, action, None, plain_aliases)
            run.state.check()
            history.append(("act", [action, None, plain_aliases], None, seen()))
        elif move < 0.35:
            parents[step] = rng.choice([None, None, *running])
            held[step] = [each for each in run.held if type(each) not in (dict, list)]
            run.start(step, parents[step])
            running.append(step)
        elif move < 0.7 and running:
            with suppress(Conflict):
                run.act(token := rng.choice(running), action, held[token], plain_aliases)
        elif move < 0.82 and leaves:
            running.remove(token := rng.choice(leaves))
            finished.append((token, run.state.finish(token)))
        elif move < 0.86 and leaves:
            running.remove(token := rng.choice(leaves))
            run.state.discard(token)
            del parents[token]
        elif finished:
            token, edits = finished.pop(rng.choice([0, 0, 0, -1]))
            outcome = run.apply(edits, token, into := parents.pop(token))
            if into is None:
                history.append(("apply", edits, outcome, seen()))
    assert run.result() == replay(history)
    return [outcome for kind, _, outcome, _ in history if kind == "apply"]


def sequential(seed, plain_aliases):
    """Calls run one at a time, and are nested, retried, or handed over late."""
    rng, run, history, late = random.Random(seed), Run(), [], []
    model, model_held, tokens = copy.deepcopy(SAVED), [], iter(range(1000))

    def call(caller):
        if rng.random() < 0.2:
            run.start(failed := next(tokens), caller)
            for _ in range(3):
                run.act(failed, rng.getrandbits(32), [*run.held], plain_aliases)
            run.state.discard(failed)
        run.start(token := next(tokens), caller)
        mine, models = [*run.held], [*model_held]
        for _ in range(rng.randrange(5)):
            if rng.random() < 0.15:
                inner, edits = call(token)
                assert run.apply(edits, inner, token) == "applied"
            run.act(token, action := rng.getrandbits(32), mine)
            act(model, models, action, False)
        return token, run.state.finish(token)

    for _ in range(15):
        if rng.random() < 0.5:
            late.append(call(None))
            if not plain_aliases and rng.random() < 0.4:
                continue
        for token, edits in late:
            assert run.apply(edits, token) == "applied"
            history.append(("apply", edits, "applied", None))
        late.clear()
        run.act(None, action := rng.getrandbits(32), None, plain_aliases)
        act(model, model_held, action, plain_aliases)
        assert run.seen() == json.dumps([model, model_held])
        history.append(("act", [action, None, plain_aliases], None, run.seen()))
    assert run.result() == replay(history)


@pytest.mark.parametrize("plain_aliases", [False, True])
def test_a_replay_of_overlapping_calls_sees_what_the_first_run_saw(plain_aliases):
    outcomes = [outcome for seed in range(100) for outcome in overlapping(seed, plain_aliases)]
    assert outcomes.count("applied") > 10 * outcomes.count("conflict") > 0


@pytest.mark.parametrize("plain_aliases", [False, True])
def test_calls_that_do_not_overlap_do_what_plain_python_does(plain_aliases):
    for seed in [*range(100), 829, 1229, 1856]:
        sequential(seed, plain_aliases)
