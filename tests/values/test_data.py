"""Whatever is let in can be read back, and the rest is refused with its cause."""

import dataclasses
import enum
import functools
from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr
from pydantic_core import from_json, to_json

from tenure import InvalidArgument
from tenure.values.data import DEPTH_MAX, clean_text, identity_of, to_data

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e308, 1e308) | st.text()
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10
)


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: object


class Reading(BaseModel):
    value: float = 0
    key: SecretStr | None = None


def nested(depth):
    return functools.reduce(lambda inner, _: {"a": inner}, range(depth), 0)


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


@settings(deadline=None, derandomize=True, database=None, suppress_health_check=["too_slow"])
@given(JSON)
def test_json_is_stored_and_read_back_exactly(value):
    assert repr(from_json(to_json(to_data(value, "It")))) == repr(value)


def test_the_deepest_value_can_be_read_back_from_inside_a_checkpoint():
    deepest = to_data(nested(DEPTH_MAX), "It")
    checkpoint = {"turn": {"inputs": [{"about": {"content": deepest}}]}}
    assert from_json(to_json(checkpoint)) == checkpoint


def test_what_is_stored_is_a_copy():
    value = {"items": [1]}
    data = to_data(value, "It")
    value["items"].append(2)
    assert data == {"items": [1]}


def test_tuples_enums_dataclasses_and_models_become_json():
    value = (Colour.RED, Point(1), Reading(value=1.5))
    assert to_data(value, "It") == ["red", {"x": 1}, {"value": 1.5, "key": None}]


@pytest.mark.parametrize(
    ("text", "kept"),
    [("a\ud83db", "a\ufffdb"), ("\ude00\ud83d", "\ufffd\ufffd"), ("\ufeff😀\0", "\ufeff😀\0")],
    ids=ascii,
)
def test_only_a_lone_surrogate_is_replaced(text, kept):
    assert clean_text(text) == kept
    assert to_data({text: text}, "It") == {kept: kept}


REFUSED = {
    "NaN": [float("nan")],
    "infinity": Point(float("-inf")),
    "no NaN": Reading(value=float("nan")),
    "secret": Reading(key="hunter2-hunter2"),
    "nested more than 128": nested(DEPTH_MAX + 1),
    "contains itself": containing_itself(),
    "integer": 10**5000,
    "keys are the same": dict.fromkeys(["\ud83d", "\ufffd"]),
    "keys are strings": {(1, 2): 3},
    "cannot hold a set": {1},
    "larger than the limit": "x" * 10_001,
    "too many values": functools.reduce(lambda inner, _: [inner] * 10, range(30), 0),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_value_and_the_cause(cause):
    with pytest.raises(InvalidArgument, match=f"^The content .*{cause}"):
        to_data(REFUSED[cause], "The content", limit=10_000)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([object(), 1], [object(), 1]),
        (Point(object()), Point(object())),
        (Reading(key="one secret"), Reading(key="another")),
        ({"b", "a", "c"}, {"c", "a", "b"}),
        (containing_itself(), containing_itself()),
    ],
    ids=["a client", "a client in a field", "a secret", "a set's order", "a cycle"],
)
def test_a_calls_identity_leaves_out_what_is_not_data(one, other):
    assert identity_of(one) == identity_of(other)


def test_a_calls_identity_tells_all_data_apart():
    values = [None, 1, 1.0, True, "1", b"1", b"2", Decimal(2), Decimal(3), float("nan")]
    values += [date(2030, 1, 1), date(2030, 1, 2), Point(1), Point(2), Reading(value=1), Reading()]
    values += [{1: "a"}, {2: "a"}, Colour.RED, [object(), 1], [object(), 2]]
    assert len({to_json(identity_of(value)) for value in values}) == len(values)
