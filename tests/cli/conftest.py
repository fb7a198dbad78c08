import subprocess
from contextlib import ExitStack

import pytest

from tests.cli.commands import APP, TENURE


@pytest.fixture
def start():
    """Starts `tenure run` on pipes, or another command, and ends it after the test."""
    with ExitStack() as processes:

        def start(*flags, command=("run", APP), **options):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = subprocess.Popen(
                [*TENURE, *command, *flags], text=True, bufsize=1, **pipes | options
            )
            processes.enter_context(process)
            processes.callback(process.kill)
            return process

        yield start
