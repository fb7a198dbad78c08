"""What the SQLite store relies on in FTS5: that terms can join and leave a row one by one."""

import random
import re
from pathlib import Path

import tenure
from tenure.adapters.sqlite import search
from tenure.kernel.events import SessionKey
from tenure.ports.store import IndexEntry


async def test_the_index_stays_exact_through_merges_and_no_deleted_term_is_left(monkeypatch):
    monkeypatch.setattr(search, "_TAKEN_A_COMMIT", 150)
    chance, ids = random.Random(1), [f"s{n}" for n in range(12)]
    async with tenure.open(lambda turn: None, home="home") as runtime:
        store = runtime.service.parts.ports.store
        read = store.connections.read
        with store.connections.transaction() as writer:  # Small pages make merges stop halfway.
            writer.execute("INSERT INTO search_terms (search_terms, rank) VALUES ('pgsz', 64)")
            writer.execute("CREATE VIRTUAL TABLE pairs USING fts5vocab(search_terms, instance)")
        for id in ids:
            await runtime.session(id).create()

        def check():
            entries = read("SELECT id, terms FROM search_entries", ())
            wanted = {(id, term) for id, terms in entries for term in terms.split()}
            assert set(read("SELECT doc, term FROM pairs", ())) == wanted
            assert read("PRAGMA integrity_check", ()) == [("ok",)]

        common, ever = {chance.getrandbits(63) for _ in range(20)}, set()
        for _ in range(300):
            key = SessionKey("default", chance.choice(ids))
            seq, terms = store.index_entry(key) or (0, set())
            if chance.random() < 0.15:
                terms = set(chance.sample(sorted(terms), len(terms) // 2))
            ever |= (terms := terms | common | {chance.getrandbits(63) for _ in range(60)})
            entry = IndexEntry(key, store.events(key, 0, 1)[0], seq, seq + 1, terms, [])
            assert store.index([entry]) == [True]
        check()
        # A merge that goes on later names its next page by a whole term.
        assert read("SELECT 1 FROM search_terms_idx WHERE length(term) > 16", ())

        for id in ids[1:]:
            await runtime.session(id).delete()
        check()
        gone = ever - store.index_entry(SessionKey("default", ids[0]))[1]
        stored = b" ".join(path.read_bytes() for path in Path("home").glob("*.db*"))
        runs = re.findall(rb"[0-9a-f]{10,}", stored)
        ends = {run[at : at + 10].decode() for run in runs for at in range(len(run) - 9)}
        left = {term for term in ever if f"{term:016x}"[-10:] in ends}
        assert left == ever - gone
