"""A recorded value comes back as its function's annotation says, or is refused at once."""

import dataclasses
import enum
import functools
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import pydantic
import pytest
from pydantic_core import from_json, to_json

from tenure import InvalidArgument
from tenure.values.returns import returns_of


class Cat(pydantic.BaseModel):
    name: str


class Kitten(Cat):
    weeks: int


class Dog(pydantic.BaseModel):
    name: str


class Aliased(pydantic.BaseModel, strict=True):
    placed_on: date = pydantic.Field(alias="placedOn")


@dataclasses.dataclass
class File:
    data: bytes
    size: int = dataclasses.field(default=0, init=False)


class Pair(NamedTuple):
    left: int
    right: Decimal


class Size(enum.Enum):
    SMALL = 1


def returning(annotation):
    def fn():
        pass

    fn.__annotations__["return"] = annotation
    return fn


def through_the_log(fn, value):
    returns = returns_of(fn)
    return returns.read(from_json(to_json(returns.record(value, "It"))), "It")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Cat, Cat(name="Tom")),
        ("list[Cat] | None", [Cat(name="Tom")]),
        (Cat | None, None),
        (Aliased, Aliased(placedOn=date(2030, 1, 2))),
        (File, File(bytes(range(256)))),
        (bytes, b"\xff\0"),
        (Pair, Pair(1, Decimal("0.10"))),
        (dict[int, Size], {1: Size.SMALL}),
        (tuple[UUID, datetime], (UUID(int=1), datetime(2030, 1, 2, tzinfo=UTC))),
        (set[str], {"a", "b"}),
        (int, 2**80),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_value_comes_back_as_its_annotated_type(annotation, value):
    back = through_the_log(returning(annotation), value)
    assert (type(back), back) == (type(value), value)


@pytest.mark.parametrize("fn", [lambda: None, returning("NoSuchType")], ids=["none", "unknown"])
def test_without_a_usable_annotation_json_alone_is_read_as_it_is(fn):
    value = (Cat(name="Tom"), date(2030, 1, 2))
    assert through_the_log(fn, value) == [{"name": "Tom"}, "2030-01-02"]


class Shelter:
    def adopt(self) -> Cat: ...

    async def __call__(self) -> Cat: ...


@pytest.mark.parametrize(
    "fn",
    [
        Shelter().adopt,
        Shelter(),
        functools.partial(Shelter.adopt, None),
        functools.cache(returning(Cat)),
        Cat,
    ],
    ids=["method", "callable object", "partial", "decorated", "class"],
)
def test_the_annotation_is_found_on_any_kind_of_function(fn):
    assert through_the_log(fn, {"name": "Tom"}) == Cat(name="Tom")


def test_a_name_that_only_type_checkers_import_costs_no_other_annotation():
    source = """
@functools.lru_cache
def adopt(shelter: Unknown) -> Cat: ...

def count(cat: Cat) -> list[Unknown]: ...
"""
    # Before Python 3.14, such a name needs this import, which makes annotations strings.
    future = "from __future__ import annotations" if sys.version_info < (3, 14) else ""
    made = {}
    exec(future + source, globals(), made)
    assert returns_of(made["adopt"]).read({"name": "Tom"}, "It") == Cat(name="Tom")
    assert returns_of(made["count"]).read([1], "It") == [1]


def test_a_value_that_does_not_fit_is_refused_before_it_is_recorded():
    with pytest.raises(InvalidArgument, match=r"Cat.*name"):
        returns_of(returning(Cat)).record({"nom": "Tom"}, "It")


def test_bytes_need_an_annotation():
    with pytest.raises(InvalidArgument, match="annotation"):
        returns_of(lambda: None).record(b"hello", "It")


def measured(file):
    file.size = len(file.data)
    return file


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, b"hello"),
        (dict, {"output": b"hello"}),
        (bytes | str, "abcd"),
        (Cat | Dog, Dog(name="Rex")),
        (File, measured(File(b"hello"))),
        (list[Cat], [Kitten(name="Tom", weeks=3)]),
        (dict, {1: "a"}),
    ],
    ids=["bytes as text", "in a dict", "as bytes", "look-alikes", "set later", "subclass", "keys"],
)
def test_a_value_that_json_alone_would_change_is_refused(annotation, value):
    with pytest.raises(InvalidArgument):
        through_the_log(returning(annotation), value)
