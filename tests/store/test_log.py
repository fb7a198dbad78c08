"""The log and its conditional append, on which all safety rests."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tenure import InvalidArgument
from tenure.kernel.events import SessionKey
from tenure.ports.store import FIRST_KEY, Row, StoredEvent, StoreDown
from tests.store.appends import (
    AWKWARD_NAMES,
    OTHER_TENANTS_A,
    A,
    B,
    C,
    append,
    event,
    seqs,
    summary,
    write,
)

DERIVED = {"rows": [Row("inputs", "m1", b"1")], "summary": summary(), "checkpoint": event(1)}


def derived(store, key):
    return store.rows(key, "inputs"), store.summary(key), store.checkpoint(key)


def test_an_unknown_session_is_empty(store):
    assert store.head(A)[:3] == (0, 0, None)
    assert store.events(A, 0, 10) == store.events_at(A, [1]) == []
    assert store.row(A, "inputs", "m1") is None
    assert derived(store, A) == ([], None, None)


def test_an_append_moves_the_head(store):
    assert store.append([append(A, count=3, epoch=7)]) == [True]
    assert store.head(A)[:3] == (7, 3, "host")


@pytest.mark.parametrize("id", ["m1", *AWKWARD_NAMES])
def test_an_append_is_refused_alone_if_an_input_of_its_is_not_new(store, id):
    write(store, A, rows=[Row("inputs", id, b"first")])
    write(store, B, rows=[Row("items", id, b"")])
    write(store, OTHER_TENANTS_A)
    new = {"rows": [Row("inputs", id, b"second")], "new_inputs": ["other", id]}
    appends = [append(key, (1, 1), **new) for key in (OTHER_TENANTS_A, A, B)]
    assert store.append(appends) == [True, False, True]
    assert (seqs(store, A), store.row(A, "inputs", id)) == ([1], b"first")
    assert (seqs(store, B), store.row(B, "inputs", id)) == ([1, 2], b"second")


def test_an_append_that_is_sent_again_is_not_refused_for_its_own_input(store):
    write(store, A)
    admission = append(A, (1, 1), rows=[Row("inputs", "m1", b"")], new_inputs=["m1"])
    assert store.append([admission]) == store.append([admission]) == [True]
    assert seqs(store, A) == [1, 2]


def test_an_owner_with_no_lease_is_not_alive(store):
    write(store, A)
    assert store.head(A).owner_is != "alive"


def test_an_owner_can_let_go(store):
    write(store, A)
    leaving = append(A, (1, 1), count=0)
    assert store.append([leaving._replace(head=leaving.head._replace(owner=None))]) == [True]
    assert store.head(A)[:3] == (1, 1, None)


def test_events_come_back_in_pages_in_order_of_seq(store):
    write(store, A, count=12)
    assert store.events(A, 8, 3) == [event(9), event(10), event(11)]
    assert store.events(A, 11, 3) == [event(12)]
    assert store.events(A, 12, 3) == []


def test_chosen_events_come_back_in_order_without_those_that_are_missing(store):
    write(store, A, count=12)
    assert store.events_at(A, [10, 99, 2]) == [event(2), event(10)]
    assert store.events_at(A, []) == []


@pytest.mark.parametrize(
    "body", [b"", bytes(range(256)), b"x" * 3_000_000], ids=["empty", "every byte", "large"]
)
def test_bytes_come_back_exactly(store, body):
    sealed = StoredEvent(1, "test.event", body, 2**32 - 1)
    write(store, A, events=[sealed], rows=[Row("items", "i", body)], checkpoint=sealed)
    assert store.events(A, 0, 1) == [sealed]
    assert store.checkpoint(A) == sealed
    assert store.row(A, "items", "i") == body


def test_any_text_names_a_tenant_or_a_session_of_its_own(store):
    keys = [SessionKey(name, name) for name in AWKWARD_NAMES]
    keys += [SessionKey("acme", name) for name in AWKWARD_NAMES]
    assert all(store.append([append(key, events=[event(1, repr(key).encode())]) for key in keys]))
    for key in keys:
        assert store.events(key, 0, 9) == [event(1, repr(key).encode())]
    assert store.keys(FIRST_KEY, 99) == sorted(keys)


@pytest.mark.parametrize(
    "after",
    [(0, 0), (1, 2), (3, 2), (2, 1), (2, 3)],
    ids=["new", "older epoch", "later epoch", "older seq", "later seq"],
)
def test_an_append_on_another_head_writes_nothing(store, after):
    write(store, A, count=2, epoch=2)
    assert store.append([append(A, after, epoch=after[0] or 1, **DERIVED)]) == [False]
    assert store.head(A)[:2] == (2, 2)
    assert seqs(store, A) == [1, 2]
    assert derived(store, A) == ([], None, None)


def test_an_append_on_a_head_that_never_was_writes_nothing(store):
    assert store.append([append(A, (1, 5))]) == [False]
    assert store.head(A)[:2] == (0, 0)
    assert store.keys(FIRST_KEY, 9) == []


def test_a_new_epoch_fences_the_old_owner_with_no_event(store):
    write(store, A)
    write(store, A, count=0, epoch=2)
    assert store.append([append(A, (1, 1))]) == [False]


@pytest.mark.parametrize("removal", [{"clear": "all"}, {"set_aside": (1, 1)}], ids=str)
def test_a_fenced_owner_removes_nothing(store, removal):
    write(store, A, epoch=2, **DERIVED)
    assert store.append([append(A, (1, 1), count=0, **removal)]) == [False]
    assert seqs(store, A) == [1]
    assert store.summary(A) == summary()


def test_a_refused_append_spoils_no_neighbour(store):
    write(store, B)
    assert store.append([append(C), append(B), append(A)]) == [True, False, True]
    assert [seqs(store, key) for key in (A, B, C)] == [[1], [1], [1]]


def test_an_append_sent_again_is_written_once(store):
    first = append(A, count=2)
    assert store.append([first]) == [True]
    assert store.append([first, append(B)]) == [True, True]
    assert seqs(store, A) == [1, 2]


def test_an_append_sent_again_after_a_takeover_undoes_nothing(store):
    first = append(A)
    store.append([first])
    write(store, A, epoch=2)
    store.append([first])
    assert store.head(A)[:2] == (2, 2)
    assert seqs(store, A) == [1, 2]


def test_a_commit_may_be_empty_or_hold_thousands_of_sessions(store):
    assert store.append([]) == []
    keys = [SessionKey("acme", f"{number:04}") for number in range(2100)]
    write(store, keys[1500])
    written = store.append([append(key, count=2, **DERIVED) for key in keys])
    assert written == [key != keys[1500] for key in keys]
    assert seqs(store, keys[-1]) == [1, 2]


@pytest.mark.parametrize("head", [(0, 0), (1, 1)], ids=["new session", "takeover"])
def test_of_rival_owners_exactly_one_wins(open_store, head):
    stores = [open_store() for _ in range(3)]
    keys = [SessionKey("acme", str(number)) for number in range(20)]
    if head != (0, 0):
        stores[0].append([append(key) for key in keys])

    def claim(rival):
        """Half go through the keys backwards, as deadlocks like."""
        order = keys[:: 1 if rival % 2 else -1]
        mine = [event(head[1] + 1, b"%d" % rival)]
        won = stores[rival % 3].append([append(key, head, epoch=2, events=mine) for key in order])
        return [(key, mine[0]) for key, ours in zip(order, won, strict=True) if ours]

    with ThreadPoolExecutor(6) as threads:
        wins = [win for wins in threads.map(claim, range(6)) for win in wins]
    assert sorted(wins) == sorted((key, *stores[0].events(key, head[1], 9)) for key in keys)


def test_a_reader_never_sees_a_head_before_its_events(store):
    with ThreadPoolExecutor(1) as threads:
        writing = threads.submit(lambda: [write(store, A, count=3) for _ in range(30)])
        while not writing.done():
            last = store.head(A).last_seq
            seen = seqs(store, A)
            assert len(seen) >= last and len(seen) % 3 == 0
    writing.result()
    assert seqs(store, A) == list(range(1, 91))


def test_what_was_committed_is_there_after_a_close(open_store):
    store, first = open_store(), append(A, **DERIVED)
    store.append([first])
    store.close()
    store = open_store()
    assert store.append([first]) == [True]
    assert seqs(store, A) == [1]
    assert derived(store, A) == (DERIVED["rows"], summary(), event(1))


def test_a_closed_store_is_down(store):
    store.close()
    for call in (store.probe, lambda: store.head(A), lambda: store.append([append(A)])):
        with pytest.raises(StoreDown):
            call()


def test_clearing_what_is_derived_keeps_the_log(store):
    store.append([append(key, **DERIVED) for key in (A, B, OTHER_TENANTS_A)])
    write(store, A, count=0, clear="derived")
    assert seqs(store, A) == [1]
    assert derived(store, A) == ([], None, None)
    assert store.keys(FIRST_KEY, 9) == [A, B, OTHER_TENANTS_A]
    assert all(derived(store, B)) and all(derived(store, OTHER_TENANTS_A))


def test_clearing_comes_before_the_rest_of_its_append(store):
    write(store, A, **DERIVED)
    rebuilt = [Row("inputs", "m2", b"2")]
    write(store, A, clear="all", rows=rebuilt, summary=summary(turns=1))
    assert seqs(store, A) == [2]
    assert derived(store, A) == (rebuilt, summary(turns=1), None)


def test_the_epoch_outlives_the_session(store):
    store.append([append(key, count=2, epoch=4, **DERIVED) for key in (A, OTHER_TENANTS_A)])
    deletion = append(A, (4, 2), count=0, epoch=5, clear="all")
    assert store.append([deletion._replace(head=deletion.head._replace(last_seq=0))]) == [True]
    assert (store.head(A)[:2], seqs(store, A)) == ((5, 0), [])
    assert derived(store, A) == ([], None, None)
    assert store.keys(FIRST_KEY, 9) == [OTHER_TENANTS_A]
    assert seqs(store, OTHER_TENANTS_A) == [1, 2]
    assert store.append([append(A)]) == [False]
    assert store.append([append(A, (5, 0), epoch=6)]) == [True]


def delete(store, key):
    epoch, last_seq, *_ = store.head(key)
    deletion = append(key, (epoch, last_seq), count=0, epoch=epoch + 1, clear="all")
    deletion = deletion._replace(head=deletion.head._replace(last_seq=0))
    assert store.append([deletion]) == [True]
    return deletion


def test_a_head_under_its_hash_still_fences_every_old_owner(open_store):
    store = open_store()
    write(store, A, count=2, epoch=4)
    deletion = delete(store, A)
    store.anonymize([A])
    store = open_store()
    assert store.head(A)[:3] == (5, 0, None)
    assert store.head(OTHER_TENANTS_A)[:2] == (0, 0)
    for stale in ((0, 0), (4, 0), (4, 2), (6, 0)):
        assert store.append([append(A, stale)]) == [False]
    assert store.append([deletion]) == [True]
    assert store.deleted(9) == store.keys(FIRST_KEY, 9) == []
    assert store.append([append(A, (5, 0), epoch=6), append(B)]) == [True, True]
    assert (store.head(A)[:2], seqs(store, A)) == ((6, 1), [1])
    delete(store, A)
    store.anonymize([A])
    assert store.append([append(A, (5, 0), epoch=6)]) == [False]
    assert store.head(A)[:2] == (7, 0)


def test_only_deleted_sessions_are_listed_as_such_and_anonymized(store):
    store.append([append(key) for key in (A, B, C, OTHER_TENANTS_A)])
    for key in (OTHER_TENANTS_A, C, A):
        delete(store, key)
    assert (store.deleted(9), store.deleted(2)) == ([A, C, OTHER_TENANTS_A], [A, C])
    store.anonymize([])
    store.anonymize([B, A, SessionKey("acme", "never")])
    assert store.deleted(9) == [C, OTHER_TENANTS_A]
    assert (store.keys(FIRST_KEY, 9), store.head(B)[:3]) == ([B], (1, 1, "host"))
    assert store.scrub()


def test_events_set_aside_leave_the_log(store):
    store.append([append(key, count=5) for key in (A, B, OTHER_TENANTS_A)])
    write(store, A, set_aside=(3, 5))
    assert seqs(store, A) == [1, 2, 6]
    assert seqs(store, B) == seqs(store, OTHER_TENANTS_A) == [1, 2, 3, 4, 5]


NO_TENANT = SessionKey("", "a")


@pytest.mark.parametrize(
    "call",
    [
        ("append", [append(A), append(NO_TENANT)]),
        ("head", NO_TENANT),
        ("checkpoint", NO_TENANT),
        ("events", NO_TENANT, 0, 1),
        ("events_at", NO_TENANT, [1]),
        ("row", NO_TENANT, "inputs", "m1"),
        ("rows", NO_TENANT, "inputs"),
        ("summary", NO_TENANT),
        ("sessions", "", "", 1),
        ("open_items", "", (0.0, "", ""), 1),
    ],
    ids=lambda call: call[0],
)
def test_a_call_without_a_tenant_fails(store, call):
    with pytest.raises(InvalidArgument, match="tenant"):
        getattr(store, call[0])(*call[1:])
    assert store.keys(FIRST_KEY, 9) == []


def test_the_access_log_keeps_the_first_entry_of_each_seq(store):
    assert store.access_log(1) == []
    for seq, body in (1, b"one"), (2, b"two"), (2, b"too late"):
        store.log_access(seq, body)

    assert store.access_log(1) == [(1, b"one"), (2, b"two")]
    assert store.access_log(2) == [(2, b"two")]


def test_a_rate_note_replaces_its_hosts_last_and_drops_those_that_have_expired(store):
    assert store.rate_notes("api") == []
    store.set_rate_note("api", "a", b"first", 0.0, 10.0)
    store.set_rate_note("api", "a", b"second", 1.0, 19.0)
    store.set_rate_note("web", "a", b"other", 1.0, 19.0)
    store.set_rate_note("api", "b", b"third", 15.0, 15.0)
    assert store.rate_notes("api") == [b"second", b"third"]
    store.set_rate_note("api", "c", b"fourth", 25.0, 15.0)
    assert store.rate_notes("api") == [b"third", b"fourth"]
    assert store.rate_notes("web") == [b"other"]


def test_the_host_log_has_an_order_of_its_own(store):
    assert store.host_log(5) == []
    for body in (b"one", b"two\0", b"three"):
        store.log_host(body)
    (earlier, two), (later, three) = store.host_log(2)
    assert (two, three) == (b"two\0", b"three")
    assert earlier < later


def test_a_probe_leaves_nothing_to_be_seen(store):
    store.probe()
    store.probe()
    assert store.keys(FIRST_KEY, 9) == store.host_log(9) == []
