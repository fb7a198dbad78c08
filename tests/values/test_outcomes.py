"""A result comes back whole from its outcome, or is refused with the cause."""

import abc
import dataclasses
import enum
import functools
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, PrivateAttr
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

import tenure
from tenure import InvalidArgument
from tenure.values.data import DEPTH_MAX, identity_of
from tenure.values.returns import ANYTHING, Returns
from tests.values.test_data import JSON, containing_itself, nested

T = TypeVar("T")
DAY = date(2030, 1, 2)


class Payment(BaseModel):
    cents: int
    note: str = ""


class Refund(Payment):
    order: str


class Batch(BaseModel):
    payments: list[Payment]
    about: Any = None


class Open(BaseModel, extra="allow"):
    pass


class Traced(BaseModel):
    _request_id: str = ""
    _lock: Any = PrivateAttr(default_factory=threading.Lock)


class Login(BaseModel):
    password: str = Field("", exclude=True)


class Doubled(BaseModel):
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def double(cls, n):
        return n * 2


class Page(BaseModel, Generic[T]):
    items: list[T]


class Shape(BaseModel, abc.ABC):
    @abc.abstractmethod
    def area(self): ...


class Square(Shape):
    side: int

    def area(self):
        return self.side**2


@dataclasses.dataclass(frozen=True)
class Parcel:
    grams: int


@dataclasses.dataclass(frozen=True, slots=True)
class Fragile(Parcel):
    packed: date


@dataclasses.dataclass
class Box:
    content: object


class Pair(NamedTuple):
    left: object
    right: object


class Size(enum.Enum):
    SMALL = (1, 2)


class Colour(enum.StrEnum):
    RED = "red"


class Row(TypedDict):
    id: int


class Money:
    def __init__(self, amount):
        self.amount = amount

    def __repr__(self):
        return f"Money({self.amount!r})"


class Tip(Money):
    pass


class Labelled(list):
    pass


tenure.register_type(Money, lambda money: money.amount, lambda data: Money(Decimal(data)))


def having(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def through_the_log(value, annotation=Any):
    outcome = from_json(to_json(Returns(annotation).outcome(value, "It")))
    return Returns(annotation).restore(outcome, "It")


REFUND = Refund(cents=5, order="7")
WHOLE = [
    (Payment, REFUND),
    (Payment | None, REFUND),
    (dict[str, list[Payment]], {"a": [Payment(cents=1), REFUND]}),
    (Iterable[Payment], [REFUND]),
    (Batch, Batch(payments=[REFUND], about={1: DAY})),
    (Page[Payment], Page(items=[REFUND])),
    (Shape, Square(side=2)),
    (Parcel, Fragile(1, DAY)),
    (set[Parcel], {Fragile(1, DAY)}),
    (Open, Open(when=DAY)),
    (Doubled, Doubled(n=1)),
    (Box, Box(Box((1, IPv4Address(1))))),
    (Row, {"id": 1, "more": DAY}),
    (dict, {1: "a", None: "b", (1, DAY): "c", Colour.RED: "d", 1.5: "e"}),
    (dict[str, Any], {"when": DAY, "data": b"\xff"}),
    (dict[str, int], Counter("aab")),
    (dict, defaultdict(list, {1: [2]})),
    (dict, OrderedDict(b=1, a=2)),
    (tuple, Pair(1, Size.SMALL)),
    (list, [(), {1}, frozenset({(1, 2)}), deque([1], 5), bytearray(b"a"), Colour.RED]),
    (list, [time(1, 2, 3, 4), timedelta(-400, 1, 2), Decimal("1.10"), UUID(int=1), Path("/a")]),
    (datetime, datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))),
    (bytes | str, "abcd"),
    (Money, Money(Decimal(1))),
    (dict[int, Money | None], {1: Money(Decimal(1))}),
    (Box, Box([Money(Decimal(1))])),
]


@pytest.mark.parametrize("is_annotated", [True, False], ids=["annotated", "bare"])
@pytest.mark.parametrize(("annotation", "value"), WHOLE, ids=lambda each: type(each).__name__)
def test_a_value_comes_back_whole(annotation, value, is_annotated):
    assert repr(through_the_log(value, annotation if is_annotated else Any)) == repr(value)


LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.text(),
    st.binary(),
    st.dates(),
    st.datetimes(timezones=st.sampled_from([None, UTC])),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.sampled_from([*Size, *Colour]),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
        st.builds(Batch, payments=st.just([REFUND]), about=inner),
        st.dictionaries(st.integers() | st.dates() | st.just("key"), inner),
    ),
    max_leaves=8,
)
QUICK = settings(deadline=None, derandomize=True, database=None, suppress_health_check=["too_slow"])


@QUICK
@given(VALUES)
def test_any_mixture_comes_back_equal(value):
    assert through_the_log(value) == value
    assert through_the_log(Box(value), Box) == Box(value)


@QUICK
@given(JSON)
def test_plain_json_is_recorded_with_nothing_beside_it(value):
    assert ANYTHING.outcome(value, "It") == {"value": value}
    assert Returns(list).outcome([value], "It") == {"value": [value]}


def test_the_value_stays_json_that_people_can_read():
    outcome = ANYTHING.outcome({1: (REFUND, DAY)}, "It")
    assert outcome["value"] == {"1": [{"cents": 5, "note": "", "order": "7"}, "2030-01-02"]}


def test_no_class_is_named_where_the_annotation_is_enough():
    assert Returns(list[Parcel]).outcome([Parcel(1)], "It") == {"value": [{"grams": 1}]}


@pytest.mark.parametrize(
    ("annotation", "value", "back"),
    [
        (float, 1, 1.0),
        (Colour, "red", Colour.RED),
        (list[int], (1, 2), [1, 2]),
        (dict, Parcel(1), {"grams": 1}),
        (list[Payment], [{"cents": 1}, REFUND], [Payment(cents=1), REFUND]),
        (Any, MappingProxyType({1: 2}), {1: 2}),
        (Any, Labelled([DAY]), [DAY]),
        (Any, defaultdict(lambda: 1, a=2), defaultdict(None, a=2)),
    ],
)
def test_what_comes_back_in_another_form(annotation, value, back):
    assert repr(through_the_log(value, annotation)) == repr(back)


@pytest.mark.parametrize("annotation", [Batch, Any])
def test_a_model_knows_which_fields_were_set(annotation):
    batch = Batch(payments=[Payment(cents=1), Payment(cents=2, note="")])
    given = {"payments": [{"cents": 1}, {"cents": 2, "note": ""}]}
    assert through_the_log(batch, annotation).model_dump(exclude_unset=True) == given


def test_attributes_beside_the_fields_are_kept():
    assert through_the_log(having(Traced(), _request_id="r-1"), Traced)._request_id == "r-1"
    assert through_the_log(having(Box(1), sealed=DAY), Box).sealed == DAY


def test_an_excluded_field_at_its_default_is_no_loss():
    assert through_the_log(Login(), Login) == Login()


REFUSED = {
    r"Login\.password is marked exclude": Login(password="hunter2"),
    r"Box\.lock is not data": having(Box(1), lock=threading.Lock()),
    r"Labelled\.label would be lost": having(Labelled(), label="a"),
    "secret": Box(pydantic.SecretStr("hunter2")),
    "cannot hold a Tip.*register_type": [Tip(1)],
    "cannot hold a object": object(),
    "keys are the same": {1: "a", "1": "b"},
    "NaN": (float("nan"),),
    "contains itself": (containing_itself(),),
    "nested more than": (nested(DEPTH_MAX),),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_come_back_is_refused(cause):
    for annotation in (Any, type(REFUSED[cause])):
        with pytest.raises(InvalidArgument, match=f"^It cannot be stored.*{cause}") as refusal:
            Returns(annotation).outcome(REFUSED[cause], "It")
        assert "hunter2" not in str(refusal.value)


def test_a_value_that_does_not_fit_its_annotation_is_refused():
    with pytest.raises(InvalidArgument, match=r"does not fit.*cents"):
        Returns(Payment).outcome({"pence": 1}, "It")
    with pytest.raises(InvalidArgument, match=r"does not fit.*abstract"):
        Returns(Shape).outcome({"side": 1}, "It")


def test_a_class_inside_a_function_is_found_through_the_annotation():
    @functools.cache
    def classes(run):
        base = dataclasses.make_dataclass("Base", ["a"])
        return base, dataclasses.make_dataclass("Sub", ["b"], bases=(base,))

    outcome = Returns(classes(1)[0]).outcome(classes(1)[1](1, 2), "It")
    assert Returns(classes(2)[0]).restore(outcome, "It") == classes(2)[1](1, 2)
    assert through_the_log(classes(1)[1](1, DAY)) == {"a": 1, "b": DAY}


@pytest.mark.parametrize("tag", [{"class": "this:Gone"}, {"type": "this:Gone"}])
def test_a_type_that_is_not_loaded_is_named_and_not_imported(tag):
    with pytest.raises(InvalidArgument, match="this:Gone, which this process does not know"):
        ANYTHING.restore({"value": {}, "types": [{"at": [], **tag}]}, "It")
    assert "this" not in sys.modules


def test_a_record_cannot_call_the_class_that_it_names():
    outcome = {"value": "made", "types": [{"at": [], "class": "logging:FileHandler"}]}
    with pytest.raises(InvalidArgument, match="cannot be read back"):
        ANYTHING.restore(outcome, "It")
    assert not Path("made").exists()


def test_a_persons_answer_is_read_as_a_registered_type():
    assert repr(Returns(list[Money]).restore({"value": ["2"]}, "It")) == "[Money(Decimal('2'))]"
    with pytest.raises(InvalidArgument, match="does not fit"):
        Returns(Money).restore({"value": "two"}, "It")


def test_registering_a_type_changes_no_call_id():
    assert identity_of([Money(1), 2]) == [None, 2]


@pytest.mark.parametrize(
    ("encode", "decode", "cause"),
    [
        (lambda value: 1 / 0, str, "encoder .* raised ZeroDivisionError"),
        (lambda value: value, str, "gave a Faulty again"),
        (lambda value: 0, lambda data: 1 / data, "cannot be read back"),
    ],
)
def test_a_faulty_codec_is_found_before_anything_is_recorded(encode, decode, cause):
    class Faulty:
        pass

    tenure.register_type(Faulty, encode, decode)
    with pytest.raises(InvalidArgument, match=cause):
        ANYTHING.outcome(Faulty(), "It")


@pytest.mark.parametrize(
    ("kind", "name"),
    [(dict, None), (Tip(1), None), (Tip, ""), (Tip, "date"), (Tip, f"{__name__}:Money")],
)
def test_a_bad_registration_is_refused(kind, name):
    with pytest.raises(InvalidArgument):
        tenure.register_type(kind, str, str, name=name)
