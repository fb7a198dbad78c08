"""Export files: one that is refused leaves the store unchanged, and one that is taken verifies.

An input is an export's lines. Each that has no checksum is given one, as is the count of lines at
the end, or nearly every change would be refused as damage.
"""

import json
import shutil
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic_core import from_json, to_json

from tenure.host.settings import Settings
from tenure.host.storage import maintenance
from tenure.host.storage.stores import STORE_FILE, opened
from tenure.journal import access, verify
from tenure.journal.maintenance import copying, files
from tenure.kernel.errors import CannotStart, InvalidArgument
from tenure.ports.store import FIRST_KEY
from tenure.testing.invariants import log_of
from tests.fuzz.mutation import lines
from tests.simulation.world import World

_WORLDS = 25
_EVENTS_MAX = 40


def seeds():
    """The first events of simulated sessions, each of which has a type that no earlier one has."""
    seen, copies = set(), []
    for seed in range(_WORLDS):
        (world := World(seed)).run()
        for key in world.reader.store.keys(FIRST_KEY, 100):
            events = log_of(world.reader, key)[:_EVENTS_MAX]
            if new := [at for at, event in enumerate(events, 1) if event.type not in seen]:
                seen.update(event.type for event in events)
                copies.append(files.SessionCopy(key, 1, events[: new[-1]]))
    entry = access.encode("allow", "a", "all", "local", "home")
    small = copies[0]._replace(events=copies[0].events[:2])
    others = [small, small._replace(key=small.key._replace(tenant="t")), ("a1", b"{}"), entry]
    with TemporaryDirectory() as folder:
        for items in [others, *([copy] for copy in copies)]:
            files.write(path := Path(folder, "export"), items)
            whole = [json.loads(line) for line in path.read_bytes().splitlines()]
            yield lines({k: v for k, v in line.items() if k != "checksum"} for line in whole[:-1])
        yield path.read_bytes()


@contextmanager
def fuzzing():
    def feed(data):
        source = Path(folder, "export.gz" if data.startswith(b"\x1f") else "export")
        source.write_bytes(_with_checksums(data))
        try:
            tally = maintenance.import_(settings, source, lambda done, of: None)
        except (InvalidArgument, CannotStart) as refusal:
            assert refusal.suggestion
            assert _contents(home) == before, "A refused file changed the store."
        else:
            _verify(settings, source, tally)
        finally:
            if _contents(home) != before:
                shutil.rmtree(home)
                shutil.copytree(original, home)

    with TemporaryDirectory() as folder:
        home, original = Path(folder, "home"), Path(folder, "original")
        settings = Settings(home=home, plugins=("none",))
        files.write(empty := Path(folder, "empty"), [("a0", b"{}")])
        maintenance.import_(settings, empty, lambda done, of: None)
        shutil.copytree(home, original)
        before = _contents(home)
        yield feed


def _verify(settings, source, tally):
    copies = [item for item in files.read(source) if isinstance(item, files.SessionCopy)]
    assert tally.sessions + tally.there_already + len(tally.problems) == len(copies)
    with opened(settings, "read") as stores:
        assert len(stores.store.keys(FIRST_KEY, 1000)) == tally.sessions
        for key, tail in stores.maintenance.tails().items():
            assert not (problems := verify.verify(stores.store, stores.blobs, key)), problems
            events = copying.copy_out(stores.store, stores.blobs, key, tail).events
            assert events in [copy.events for copy in copies if copy.key == key]


def _contents(home):
    return {path.name: path.read_bytes() for path in home.glob(f"{STORE_FILE}*")}


def _with_checksums(data):
    def sealed(text):
        with suppress(ValueError):
            if isinstance(line := from_json(text), dict) and "checksum" not in line:
                return to_json(line | {"checksum": zlib.crc32(to_json(line))})
        return text

    if data.startswith(b"\x1f"):
        return data
    texts = data.splitlines()
    if b'"lines"' not in data:
        texts.append(to_json({"lines": len(texts)}))
    return b"\n".join(map(sealed, texts))
