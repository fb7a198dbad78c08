"""Runs the `tenure` command: in a process of its own to host agents, and in this one otherwise."""

import json
import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from tenure.cli.main import tenure
from tests.support.waiting import DEADLINE

APP = f"{Path(__file__).with_name('app.py')}:agent"
TENURE = [sys.executable, "-m", "tenure"]


def run(text, *flags, app=APP, **settings):
    """`tenure run` on some input, to its end."""
    done = subprocess.run(
        [*TENURE, "run", app, *flags],
        input=text if isinstance(text, bytes) else text.encode(),
        capture_output=True,
        timeout=DEADLINE,
        env=os.environ | {f"TENURE_{key.upper()}": str(value) for key, value in settings.items()},
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def jsonl(*lines):
    """Each line is a session and a content, and perhaps a mapping of further keys."""
    objects = ({"session": s, "content": c, **dict(*more)} for s, c, *more in lines)
    return "".join(json.dumps(each) + "\n" for each in objects)


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def outcomes(text, session):
    return [(r["outcome"], r["output"]) for r in parsed(text) if r["session"] == session]


def command(*arguments, status=0):
    result = CliRunner().invoke(tenure, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def reported(*arguments):
    return json.loads(command(*arguments, "--json"))
