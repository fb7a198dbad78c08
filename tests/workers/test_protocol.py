"""The reference for the messages is enough to write a worker from."""

import re
import sys

from tenure.host import workers
from tests.docs.generated import DOCS
from tests.support.sessions import output_of, payloads
from tests.workers.support import pooled

PAGE = (DOCS / "reference/worker-protocol.md").read_text()


async def test_the_example_worker_runs_turns_with_the_standard_library_alone(monkeypatch):
    (source,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    monkeypatch.setattr(workers, "COMMAND", (sys.executable, "-I", "-S", "-c", source))
    async with pooled("not:python") as runtime:
        session = runtime.session()
        assert [await output_of(session, text) for text in ("hi", "ho")] == ["HI", "HO"]
        assert [step["value"] for step in await payloads(session, "item.completed")] == ["HI", "HO"]
