"""`turn.state` is stored as edits, which must be exact and as small as the change."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure.kernel.patch import diff, patched

# Few distinct leaves, so that two values are often alike, and `1 == 1.0 == True` is met.
LEAVES = st.sampled_from([None, 0, 1, 1.0, True, "a", "x" * 40, "x" * 41])
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=12,
)


@settings(deadline=None, derandomize=True, database=None, max_examples=300)
@given(VALUES, VALUES)
def test_edits_turn_the_old_value_into_the_new_and_leave_the_old_alone(old, new):
    before = copy.deepcopy(old)
    edits = json.loads(json.dumps(diff(old, new)))
    assert json.dumps(patched(old, edits), sort_keys=True) == json.dumps(new, sort_keys=True)
    assert repr(old) == repr(before)


MESSAGES = [{"role": "user", "text": f"message {number}"} for number in range(1000)]
NEW = {"role": "user", "text": "new"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (MESSAGES, [*MESSAGES, NEW]),
        (MESSAGES, [NEW, *MESSAGES]),
        (MESSAGES, [*MESSAGES[2:], NEW, NEW]),
        (MESSAGES, [MESSAGES[0], *MESSAGES[3:], NEW]),
        (MESSAGES, [*MESSAGES[:500], NEW, *MESSAGES[501:]]),
        (MESSAGES, [NEW, *MESSAGES[1:], NEW]),
        (MESSAGES, [NEW, *MESSAGES[:-1]]),
        (MESSAGES, [NEW, *MESSAGES[3:], NEW]),
        ("text " * 9000, "text " * 9000 + "more"),
        ({"log": MESSAGES, "count": 1}, {"log": MESSAGES, "count": 2}),
    ],
    ids=[
        "append",
        "prepend",
        "sliding window",
        "window behind a system prompt",
        "one item",
        "new first item and append",
        "newest-first window",
        "window behind a new summary",
        "longer text",
        "a neighbour",
    ],
)
def test_a_small_change_to_a_large_value_is_a_small_edit(old, new):
    edits = diff(old, new)
    assert patched(old, edits) == new
    assert len(json.dumps(edits)) < 400
