"""What a host keeps of a session that has run, so as to send it to the same worker again."""

import sys
from types import SimpleNamespace

from tenure.kernel.events import SessionKey
from tenure.workers.pool import Pool


def test_a_session_is_remembered_without_its_id():
    started = []

    def worker(name):
        return SimpleNamespace(
            name=name,
            status="serving",
            responsive=True,
            app={"version": "1", "agents": ["agent"]},
            attempts=SimpleNamespace(running=(), fenced=(), forget=lambda key: None),
            start=lambda *_: started.append(name),
        )

    slots = {name: worker(name) for name in "12"}
    fleet = SimpleNamespace(slots=slots, workers=slots.values(), app={"version": "1"})
    pool = Pool(lambda **_: fleet, None)

    def run(id):
        key = SessionKey("default", id)
        pool.start(SimpleNamespace(key=key, agent="agent", deaths=0, run_on="1"), None)
        pool.forget(key)

    first = "a" * 200
    references = sys.getrefcount(first)
    for id in (first, "second", "second", first):
        run(id)
    assert started == ["1", "2", "2", "1"]
    del id
    assert sys.getrefcount(first) == references
