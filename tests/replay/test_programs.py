import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import tenure
from tenure.testing import programs
from tenure.testing.programs import interpreter
from tenure.testing.programs.tree import AstNode
from tests.replay import running
from tests.replay.__main__ import report, story
from tests.replay.printing import show

A_LOOP = 500


@pytest.mark.parametrize("loop", running.LOOPS)
def test_no_program_breaks_a_rule_of_replay(loop):
    first = A_LOOP * list(running.LOOPS).index(loop)
    failed = []

    def heard(seed, verdict):
        if verdict.faults:
            failed.append(f"{report(seed, loop, verdict)}\n{story(verdict)}")

    counts = running.run(loop, running.seeded(range(first, first + A_LOOP)), heard)
    assert not failed, failed[0]
    assert counts["began"] > 2 * A_LOOP
    for happening in ("kill", "crash", "stop", "verdict", "gave up", "raised", "cancelled"):
        assert counts[happening] > 10, happening
    assert all(counts[used] for used in ("signals", "ticks", "throttled", "deploys"))


def test_the_quick_set_has_every_construct_and_every_form():
    nodes = [node for _, tree in running.seeded(range(A_LOOP)) for node in tree.walk()]
    assert {node.kind for node in nodes} == {"program", "branch", *interpreter._HANDLERS}
    chosen = Counter(node.options.get(each) for node in nodes for each in ("how", "form", "fails"))
    assert set(chosen) == {
        *("gather", "TaskGroup", "anyio", "unasked", "renamed", "reworded"),
        *("timeout", "wait_for", "wait", "fail_after", "move_on_after"),
        *("lambda", "method", "object", "partial", "partial data", "data"),
        *("not done", "refused", "lost", "uncertain", None),
    }


def test_a_seed_gives_the_same_program_in_any_process_and_needs_no_anyio(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    tell = (
        "import sys; sys.modules['anyio'] = None\n"
        "from tenure.testing.programs import generate\n"
        "from tests.replay.printing import show\n"
        "for seed in range(200): print(show(generate(seed, anyio=False)))"
    )
    shown = "".join(f"{show(programs.generate(n, anyio=False))}\n" for n in range(200))
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", tell], text=True, cwd=root) == shown
    assert not any(word in shown for word in ("anyio", "fail_after", "move_on_after"))


def test_a_failing_program_shrinks_to_the_call_at_fault(monkeypatch):
    effect = tenure.Turn.effect

    async def twice_if_keyed(turn, name, *passed, key, **options):
        if key:
            await effect(turn, name, *passed, **options)
        return await effect(turn, name, *passed, key=key, **options)

    monkeypatch.setattr(tenure.Turn, "effect", twice_if_keyed)
    culprit = AstNode("effect", "3", {"name": "pay", "keyed": True, "sync": True})
    branches = [AstNode("branch", "4", {}, [culprit]), AstNode("branch", "5", {})]
    together = AstNode("together", "2", {"how": "gather", "loose": False}, branches)
    tree = AstNode(
        "program", "0", {"scenario": "plain"}, [AstNode("step", "1", {"name": "pay"}), together]
    )
    verdict, *_ = running.failures("asyncio", [tree], 4)
    *_, smallest = running.shrink("asyncio", verdict, 4)
    assert smallest.tree.body == [AstNode("effect", "3", {"name": "pay", "keyed": True})]
    assert "The effect at 3 took place 2 times." in story(smallest)
