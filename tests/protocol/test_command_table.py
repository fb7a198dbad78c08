"""Every layer follows the table of commands."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tenure
from tenure.api.local import LocalService
from tenure.kernel.command_table import TABLE
from tenure.values import validation
from tests.protocol.hosts import ROOT
from tests.support.waiting import DEADLINE

QUERY_ROW = '''
@_query("session.queueLength", "reader")
async def queue_length(self) -> int:
    """How many inputs are waiting."""
'''
QUERY = """
async def queue_length(self, session_id: str) -> int:
    return len((await self.snapshot(session_id)).queue)
"""


def add_method(file, method, before):
    head, found, tail = file.read_text().partition(f"    {before}")
    assert found
    file.write_text(head + textwrap.indent(method, "    ") + "\n" + found + tail)


def test_a_method_that_is_added_as_the_docs_say_works_in_every_layer(tmp_path, postgres_url):
    page = (ROOT / "docs/explanation/architecture.md").read_text()
    section = page.split("## Add a command\n")[1].split("\n## ")[0]
    rule, row = re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)
    package = shutil.copytree(Path(tenure.__file__).parent, tmp_path / "source/tenure")
    table = package / "kernel/command_table.py"

    with (package / "kernel/rules/admission.py").open("a") as rules:
        rules.write(rule)
    add_method(table, row, before="# ---- Control")
    add_method(table, QUERY_ROW, before="# ---- Control")
    add_method(package / "api/local.py", QUERY, before="async def snapshot")

    done = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("added_methods.py"), postgres_url],
        env=os.environ | {"PYTHONPATH": str(package.parent)},
        capture_output=True,
        text=True,
        timeout=2 * DEADLINE,
    )
    assert done.stdout == "All follow the table.\n", done.stderr


@pytest.mark.parametrize("spec", TABLE.values(), ids=lambda spec: spec.name)
def test_each_row_has_something_to_answer_it_and_a_check_for_each_field(spec):
    assert callable(spec.rule or getattr(LocalService, spec.name))
    if spec.name not in ("fork", "rewind"):
        assert len(validation._checks_of(spec.command)[0]) == len(spec.command.__struct_fields__)
