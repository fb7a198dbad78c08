"""What goes into the log comes back out."""

from copy import deepcopy
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel
from pydantic_core import from_json, to_json

from tenure import Event
from tenure.journal import codec
from tenure.kernel.events import SessionKey
from tenure.kernel.identity import digest
from tenure.kernel.patch import diff, patched
from tenure.values import exceptions
from tenure.values.data import to_data
from tenure.values.returns import Returns
from tests.kernel.properties import seeded
from tests.simulation.store import MemoryBlobs

KEY = SessionKey("default", "s")
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)


def trees(leaves, keys):
    return st.recursive(leaves, lambda x: st.lists(x) | st.dictionaries(keys, x), max_leaves=12)


JSON = trees(st.none() | st.booleans() | NUMBERS | st.text(), st.text())
ALIKE = trees(st.sampled_from([0, 1, 1.0, True, None, "x" * 40, "x" * 50]), st.sampled_from("abc"))
"""From so few leaves, two values have much in common, as a state does before and after a turn."""


def stored(value):
    event = Event(KEY.id, 1, "item.completed", {"value": value}, 0.0, "agent")
    sealed = codec.encode(event)
    return codec.read(KEY, sealed, MemoryBlobs()).payload["value"]


@seeded
@given(JSON)
def test_json_comes_back_with_every_type_and_in_the_same_order(value):
    assert repr(stored(to_data(value, "It"))) == repr(value)


@seeded
@given(st.lists(st.text() | st.sampled_from(["\0", "\ud800", "\\u0000"])))
def test_any_text_comes_back_but_for_lone_surrogates(pieces):
    text = "".join(pieces)
    assert stored(to_data(text, "It")) == text.replace("\ud800", "\ufffd")


@seeded
@given(JSON, st.data())
def test_a_flipped_bit_is_noticed(value, data):
    sealed = codec.seal(1, "item.completed", to_json(value))
    body = bytearray(sealed.body)
    body[data.draw(st.integers(0, len(body) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert codec.intact(sealed) and not codec.intact(sealed._replace(body=bytes(body)))


@seeded
@given(st.lists(st.dictionaries(st.sampled_from("abc"), ALIKE), min_size=2, max_size=5))
def test_a_states_edits_lead_to_each_next_state_and_spare_the_last(states):
    state = {}
    for wanted in states:
        before, kept = state, deepcopy(state)
        state = patched(before, from_json(to_json(diff(before, wanted))))
        assert digest(state) == digest(wanted)
        assert repr(before) == repr(kept)


class Size(Enum):
    SMALL, LARGE = 1, 2


@dataclass
class Line:
    size: Size
    tags: frozenset[str]


class Order(BaseModel):
    id: UUID
    due: date | None
    lines: list[Line]


TYPES = [Order, Line, bytes, datetime, tuple[int, str], dict[int, list[date]], set[int], str | None]
TYPED = st.one_of(
    *(st.tuples(st.just(kind), st.from_type(kind)) for kind in TYPES),
    st.tuples(st.just(Decimal), st.decimals(allow_nan=False, allow_infinity=False)),
)


@seeded
@given(TYPED)
def test_a_value_comes_back_as_its_annotated_type(typed):
    returns, value = Returns(typed[0]), typed[1]
    back = returns.read(stored(returns.record(value, "It")), "It")
    assert (type(back), back) == (type(value), value)


class Declined(Exception):
    def __init__(self, *details):
        super().__init__("declined")
        self.details = list(details)


@seeded
@given(st.sampled_from([ValueError, KeyError, TimeoutError, Declined]), st.lists(JSON, max_size=1))
def test_an_exception_comes_back_to_the_same_except_clause(kind, args):
    error = kind(*args)
    back = exceptions.rebuild(stored(exceptions.record(error)))
    assert isinstance(back, kind)
    assert (str(back), back.args) == (str(error), error.args)
    assert getattr(back, "details", None) == getattr(error, "details", None)
