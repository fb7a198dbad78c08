"""An exception rebuilt from its record is caught by the same `except`, and says the same."""

import asyncio
import dataclasses
import io
import json
import subprocess
import sys
from datetime import date
from http import HTTPStatus
from urllib.error import HTTPError

import pydantic
import pytest
from pydantic_core import from_json, to_json

import tenure
from tenure.values.exceptions import BYTES_MAX, describe, rebuild, record, trace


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


def test_attributes_keep_their_types():
    error = KeyError(("a", 1))
    error.status, error.until, error.by_id = HTTPStatus.GONE, date(2030, 1, 2), {1: b"\xff"}
    back = through_the_log(error)
    assert (back.args, back.until, back.by_id) == (error.args, error.until, error.by_id)
    assert back.status is HTTPStatus.GONE


def test_an_attribute_whose_class_is_not_loaded_is_plain_json():
    saved = record(Declined(code=HTTPStatus.GONE))
    saved["tags"]["code"][0]["class"] = "this:Gone"
    assert repr(rebuild(saved).code) == "410"


def test_the_cause_and_the_notes_are_kept_and_other_dunders_are_not():
    error = Declined(code=1)
    error.__cause__, error.__tenure_call__ = KeyError("card"), "call-1"
    error.__cause__.__cause__ = error
    error.add_note("It was the second try.")
    back = through_the_log(error)
    assert (repr(back.__cause__), back.__notes__) == ("KeyError('card')", error.__notes__)
    assert b"tenure_call" not in to_json(record(error))


def test_an_exception_may_be_a_frozen_dataclass():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Late(Exception):
        due: date

    error = Late(date(2030, 1, 2))
    object.__setattr__(error, "__cause__", KeyError("a"))
    back = through_the_log(error)
    assert (back.due, type(back.__cause__)) == (error.due, KeyError)


def test_recording_a_rebuilt_exception_changes_nothing():
    error = Declined(code=b"\xff", client=object())
    once, twice = record(error), record(through_the_log(error))
    assert once | {"traceback": ""} == twice | {"traceback": ""}


def test_the_traceback_of_a_rebuilt_exception_shows_where_it_was_first_raised():
    assert "in raw_decode" in trace(through_the_log(raised_by(json.loads, "{")))


@pytest.mark.parametrize(
    ("package", "is_shown"),
    [("tenure.turn", False), ("tenure.turn.calls.open_call", False), ("tenure.turnstile", True)],
)
def test_a_traceback_starts_after_the_frames_of_the_turn(package, is_shown):
    names = {"__package__": package, "loads": json.loads}
    exec("def caller():\n try: loads('{')\n except Exception as error: return error", names)
    assert ("in caller" in trace(names["caller"]())) is is_shown


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (SystemExit(3), "SystemExit: 3"),
        (asyncio.CancelledError(), "CancelledError"),
        (BaseExceptionGroup("both", [SystemExit(3), KeyError("a")]), "SystemExit: 3; KeyError"),
    ],
    ids=["exit", "cancel", "group"],
)
def test_a_base_exception_comes_back_as_an_ordinary_one(error, named):
    back = through_the_log(error)
    assert type(back) is RuntimeError
    assert named in str(back)


def run(code, **options):
    subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, **options)


@pytest.mark.parametrize("options", [{}, {"encoding": "latin-1"}], ids=["bytes", "text"])
def test_a_failed_process_keeps_its_output(options):
    code = "import os; os.write(1, b'\\xff\\0out'); os.write(2, b'err'); os._exit(3)"
    error = raised_by(lambda: run(code, **options))
    back = through_the_log(error)
    assert (back.returncode, back.stdout, back.stderr) == (3, error.stdout, error.stderr)
    assert len(back.stdout) == 5


def test_a_process_that_timed_out_keeps_its_output():
    back = through_the_log(subprocess.TimeoutExpired(["make"], 0.5, b"\xffso far", b"err"))
    assert (back.cmd, back.timeout, back.stdout) == (["make"], 0.5, b"\xffso far")


def test_long_output_keeps_its_start_and_its_end_less_credentials():
    output = b"start password=hunter2-hunter2 " + b"." * 5_000_000 + b"end"
    back = through_the_log(subprocess.CalledProcessError(1, "make", output))
    assert back.output.startswith(b"start password=*** ") and back.output.endswith(b"end")
    assert b"[...]" in back.output and len(back.output) <= 262_144


def test_a_record_is_bounded_however_much_the_exception_holds():
    error = Declined(code="x" * 200_000)
    for _ in range(9):
        error = ExceptionGroup("many", [error] * 3)
    wide = ExceptionGroup("many", [Declined(code=1, client="x" * 200_000)] * 100)
    assert isinstance(through_the_log(error), ExceptionGroup)
    assert len(through_the_log(wide).exceptions) == 64
    assert BYTES_MAX / 2 < len(to_json(record(wide))) < BYTES_MAX * 1.1


def test_a_record_of_the_first_release_is_read_as_it_was():
    saved = {
        "types": ["urllib.error:HTTPError", "builtins:OSError", "builtins:Exception"],
        "message": "HTTP Error 404: Not Found",
        "args": [],
        "attributes": {"code": 404, "msg": "Not Found", "__notes__": ["Twice."]},
        "lost": ["hdrs", "fp", "file", "_closer"],
        "traceback": "",
    }
    back = rebuild(saved)
    assert isinstance(back, HTTPError)
    assert (back.code, back.__notes__, str(back)) == (404, ["Twice."], saved["message"])


class Forwarding(Declined):
    def __getattr__(self, name):
        if name != "region":
            raise AttributeError(name)
        return "eu"


def test_an_exception_that_lost_an_attribute_still_asks_its_class_for_others():
    error = through_the_log(Forwarding(code=402, client=object()))
    assert (error.code, error.region) == (402, "eu")
    with pytest.raises(AttributeError, match="recorded without it"):
        _ = error.client
