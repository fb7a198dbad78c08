"""An exception rebuilt from its record is caught by the same `except`, and says the same."""

import asyncio
import io
import json
import subprocess
import sys
from urllib.error import HTTPError

import pydantic
import pytest
from pydantic_core import from_json, to_json

import tenure
from tenure.values.exceptions import describe, rebuild, record, trace


class Declined(Exception):
    def __init__(self, *, code, client=None):
        super().__init__(f"Declined with {code}.")
        self.code, self.client = code, client


class Mute(Exception):
    def __str__(self):
        raise RuntimeError("It cannot even be shown.")


def through_the_log(error):
    return rebuild(from_json(to_json(record(error))))


def raised_by(fn, *args):
    try:
        fn(*args)
    except Exception as error:
        return error
    raise AssertionError("It raised nothing.")


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (ValueError("plain", 2), ["args"]),
        (KeyError(("a", 1)), []),
        (asyncio.IncompleteReadError(b"ab", 5), ["expected"]),
        (FileNotFoundError(2, "No such file", "a.txt"), ["errno", "strerror", "filename"]),
        (raised_by(json.loads, "{"), ["lineno", "msg"]),
        (raised_by(b"\xff".decode), ["reason", "start"]),
        (ModuleNotFoundError("No module", name="nothing"), ["name"]),
        (subprocess.CalledProcessError(3, ["make"], "out", "err"), ["returncode", "stderr"]),
        (HTTPError("/orders", 404, "Not Found", {}, io.BytesIO()), ["code", "reason"]),
        (Declined(code=402, client=object()), ["code"]),
        (tenure.RateLimited("Too many.", "Wait."), ["code", "retryable", "suggestion"]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_exception_keeps_its_type_text_and_data(error, attributes):
    back = through_the_log(error)
    assert isinstance(back, type(error))
    assert describe(back) == describe(error)
    assert str(error) in trace(back)
    for name in attributes:
        assert getattr(back, name) == getattr(error, name)


def test_an_attribute_that_is_not_data_says_why_it_is_missing():
    with pytest.raises(AttributeError, match="not data"):
        _ = through_the_log(Declined(code=402, client=object())).client


def test_a_validation_error_keeps_its_lines():
    error = raised_by(pydantic.TypeAdapter(list[int]).validate_python, [1, "x"])
    [line] = through_the_log(error).errors()
    assert (line["type"], line["loc"]) == ("int_parsing", (1,))


def test_a_group_keeps_its_members():
    group = ExceptionGroup("both", [KeyError("a"), ExceptionGroup("inner", [Declined(code=1)])])
    declined, rest = through_the_log(group).split(Declined)
    assert declined.exceptions[0].exceptions[0].code == 1
    assert [type(member) for member in rest.exceptions] == [KeyError]


def test_an_exception_that_cannot_be_shown_is_still_recorded():
    assert isinstance(through_the_log(Mute()), Mute)


def test_a_class_that_is_gone_gives_its_nearest_base_and_imports_nothing():
    saved = record(KeyError("a"))
    saved["types"].insert(0, "this:Gone")
    assert type(rebuild(saved)) is KeyError
    assert "this" not in sys.modules


def test_a_credential_in_an_exception_is_not_recorded():
    error = ConnectionError("No route to postgresql://app:hunter2-hunter2@db/orders")
    error.url = error.args[0]
    assert b"hunter2" not in to_json(record(error))
