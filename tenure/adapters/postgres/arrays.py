"""Columns in PostgreSQL's binary form for arrays.

psycopg can dump a list, but it inspects every element, and a commit has thousands of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from struct import Struct
from typing import Any, TypeAlias

from psycopg import adapt, postgres, pq

_HEADER = Struct(">iiIii")  # Dimensions, whether there are nulls, element type, length, first index
_LENGTH = Struct(">i").pack
_NULL = _LENGTH(-1)


class _Array(bytes):
    """An encoded array. The server infers its type from its place in the statement."""


class _ArrayDumper(adapt.Dumper):
    format = pq.Format.BINARY

    def dump(self, array: _Array) -> bytes:
        return array


def register_arrays(adapters: adapt.AdaptersMap) -> None:
    adapters.register_dumper(_Array, _ArrayDumper)


Column: TypeAlias = Callable[[Sequence[Any]], bytes]


def columns(rows: Sequence[Sequence[Any]], *kinds: Column) -> Sequence[bytes]:
    """Turns rows into one encoded array for each column."""
    if not rows:
        return _empty(kinds)
    return [kind(column) for kind, column in zip(kinds, zip(*rows, strict=True), strict=True)]


@cache
def _empty(kinds: tuple[Column, ...]) -> tuple[bytes, ...]:
    return tuple(kind(()) for kind in kinds)


def _column(type_name: str, elements: Callable[[Sequence[Any]], list[bytes]]) -> Column:
    oid = postgres.types[type_name].oid
    return lambda values: _Array(
        b"".join([_HEADER.pack(1, 1, oid, len(values), 1), *elements(values)])
    )


def _fixed(code: str) -> Callable[[Sequence[Any]], list[bytes]]:
    pack, size = Struct(f">i{code}").pack, Struct(f">{code}").size
    return lambda values: [_NULL if value is None else pack(size, value) for value in values]


def _bytes(values: Sequence[bytes | None]) -> list[bytes]:
    return [_NULL if value is None else _LENGTH(len(value)) + value for value in values]


def _encoded(values: Sequence[str | None]) -> list[bytes]:
    return _bytes([None if value is None else value.encode() for value in values])


BIGINT = _column("int8", _fixed("q"))
FLOAT = _column("float8", _fixed("d"))
BOOLEAN = _column("bool", _fixed("?"))
BYTES = _column("bytea", _bytes)
TEXT = _column("text", _encoded)
USERS_TEXT = _column("bytea", _encoded)
