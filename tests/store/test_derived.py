"""The tables that are derived from the log, and the listings that read them."""

import json
import random

import pytest

from tenure.kernel.events import SessionKey
from tenure.kernel.results import TenantInfo
from tenure.kernel.states import State
from tenure.ports.store import FIRST_KEY, AuditQuery, IndexEntry, Row, SessionQuery
from tests.store.appends import (
    AWKWARD_NAMES,
    OTHER_TENANTS_A,
    A,
    B,
    C,
    append,
    event,
    summary,
    write,
)

FIRST_ITEM = 0.0, "", ""


def ids(listing):
    return [id for id, *_ in listing]


def test_a_summary_comes_back_with_every_field(store):
    metadata = {"z": "\0😀", "a": [1.0, 2**70, 1e-7, None, True]}
    full = summary(
        state="PAUSED",
        agent="a\0😀",
        turns=3,
        queued=2,
        pending=1,
        created_at=1_800_000_000.123456,
        archived=True,
        active=True,
        wake_at=1_900_000_000.654321,
        metadata=metadata,
    )
    write(store, A, summary=full)
    assert repr(store.summary(A)) == repr(full)
    assert store.sessions("acme", SessionQuery(archived=True), 9) == [("a", full, None)]


def test_times_come_back_to_the_last_bit(store):
    rng = random.Random(0)
    times = {f"{n:04}": rng.uniform(0, 4e9) for n in range(1000)}
    store.append(
        [append(A._replace(id=id), summary=summary(wake_at=at)) for id, at in times.items()]
    )
    assert {
        id: found.wake_at for id, found, _ in store.sessions("acme", SessionQuery(), 1000)
    } == times


def test_a_summary_or_checkpoint_stays_until_the_next_one(store):
    write(store, A, summary=summary(turns=1), checkpoint=event(1))
    write(store, A)
    assert (store.summary(A), store.checkpoint(A)) == (summary(turns=1), event(1))
    write(store, A, summary=summary(turns=2), checkpoint=event(3))
    assert (store.summary(A), store.checkpoint(A)) == (summary(turns=2), event(3))


def test_a_row_is_known_by_its_session_table_and_id(store):
    write(store, A, rows=[Row("inputs", "x", b"old"), Row("turns", "x", b"turn")])
    write(store, OTHER_TENANTS_A, rows=[Row("inputs", "x", b"theirs")])
    write(store, A, rows=[Row("inputs", "x", b"new")])
    assert store.row(A, "inputs", "x") == b"new"
    assert store.row(A, "turns", "x") == b"turn"
    assert store.row(A, "items", "x") is store.row(B, "inputs", "x") is None
    assert store.rows(A, "inputs") == [Row("inputs", "x", b"new")]


def test_of_two_rows_with_one_id_in_an_append_the_later_stays(store):
    write(store, A, rows=[Row("items", "x", b"asked", True), Row("items", "x", b"answered")])
    assert store.rows(A, "items") == [Row("items", "x", b"answered")]


def test_rows_come_in_order_of_id(store):
    rows = [Row("items", id, id.encode(), open=id == "A") for id in AWKWARD_NAMES]
    write(store, A, rows=rows)
    assert store.rows(A, "items") == sorted(rows)
    assert store.rows(A, "items", last=2) == sorted(rows)[-2:]
    assert store.rows(A, "items", 1, before=max(rows).id) == sorted(rows)[-2:-1]
    assert store.rows(A, "items", last=0) == []


def test_a_tenants_sessions_are_listed_in_pages_in_order_of_id(store):
    keys = [SessionKey("acme", id) for id in AWKWARD_NAMES]
    store.append([append(key, summary=summary()) for key in [*keys, OTHER_TENANTS_A]])
    in_order = sorted(AWKWARD_NAMES)
    assert ids(store.sessions("acme", SessionQuery(), 99)) == in_order
    for place, after in enumerate(in_order, 1):
        assert (
            ids(store.sessions("acme", SessionQuery(after=after), 2)) == in_order[place : place + 2]
        )


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({}, "ab"),
        ({"archived": True}, "abc"),
        ({"state": "IDLE"}, "a"),
        ({"state": "COMPLETED"}, "b"),
        ({"state": "COMPLETED", "archived": True}, "bc"),
        ({"state": "FAILED"}, ""),
    ],
    ids=str,
)
def test_sessions_are_listed_by_state_and_without_the_archived(store, wanted, expected):
    write(store, A, summary=summary())
    write(store, B, summary=summary(state="COMPLETED"))
    write(store, C, summary=summary(state="COMPLETED", archived=True))
    assert ids(store.sessions("acme", SessionQuery(**wanted), 9)) == list(expected)


def test_held_sessions_are_listed_apart_from_other_paused_ones(store):
    write(store, A, summary=summary(state="PAUSED"))
    write(store, B, summary=(held := summary(state="PAUSED", substate="HELD")))
    assert store.sessions("acme", SessionQuery(state="HELD"), 9) == [("b", held, None)]
    assert store.count_sessions("acme", SessionQuery(state="PAUSED")) == 2


def test_a_tenant_s_totals_count_what_waits_in_sessions_of_every_state(store):
    for state in map(str, State):
        write(store, SessionKey("acme", state), summary=summary(state=state, queued=1, pending=2))
    for tenant in "calm", "zenith":
        write(store, SessionKey(tenant, "a"), summary=summary(pending=int(tenant == "zenith")))
    acme, zenith = TenantInfo("acme", 1, 1, 1, 7, 14), TenantInfo("zenith", 0, 0, 0, 0, 1)
    assert store.tenants("", 2, False) == [acme, TenantInfo("calm", 0, 0, 0, 0, 0)]
    assert store.tenants("", 2, True) == [acme, zenith]
    assert store.tenants("d", 9, False) == [zenith]
    assert store.tenants("zz", 9, False) == []


def test_sessions_of_one_instant_are_paged_by_id_when_the_recent_come_first(store):
    for key, at in (A, 2.0), (B, 1.0), (C, 2.0):
        write(store, key, summary=summary(updated_at=at))
    recent = SessionQuery(order="recent")
    assert ids(store.sessions("acme", recent, 9)) == list("cab")
    assert ids(store.sessions("acme", recent._replace(after="c", after_updated_at=2.0), 9)) == [
        "a",
        "b",
    ]


def test_an_entry_of_the_search_index_is_stored_only_if_what_it_rests_on_holds(store):
    for _ in range(2):
        write(store, A, summary=summary())
    entry = IndexEntry(A, store.events(A, 0, 1)[0], 0, 1, {1, 2}, [("failed", 5.0)])
    assert store.index([entry._replace(first=entry.first._replace(checksum=0))]) == [False]
    assert store.index([entry]) + store.index([entry]) == [True, False]
    assert store.backlog(FIRST_KEY, 9) == [A]
    assert store.index([entry._replace(after=1, seq=2, terms={2, 3}, endings=[])]) == [True]
    assert (store.backlog(FIRST_KEY, 9), store.index_entry(A)) == ([], (2, {2, 3}))
    failed = SessionQuery(outcome="failed", since=5.0)
    assert [store.count_sessions("acme", failed, terms) for terms in ([2, 3], [1, 2])] == [1, 0]


def item(id, at):
    body = {"name": '\0,"requested_at":0', "requested_at": at, "preview": {"requested_at": 1}}
    return Row("items", id, json.dumps(body, separators=(",", ":")).encode(), True)


def test_open_items_are_listed_oldest_first_in_pages_until_they_close(store):
    old, new = 999_999_999.1234567, 1_798_000_000.7654321
    one, two, three = item("1", new), item("2", new), item("3", old)
    write(store, B, rows=[one, three])
    write(store, A, rows=[two, one, Row("items", "3", b"closed")])
    write(store, OTHER_TENANTS_A, rows=[one])
    assert store.open_items("acme", FIRST_ITEM, 2) == [("b", three), ("a", one)]
    assert store.open_items("acme", (old, "b", "3"), 1) == [("a", one)]
    assert store.open_items("acme", (new, "a", "1"), 9) == [("a", two), ("b", one)]
    write(store, A, rows=[one._replace(open=False)])
    assert store.open_items("acme", FIRST_ITEM, 9) == [("b", three), ("a", two), ("b", one)]


def test_decisions_are_found_newest_first_and_go_with_their_session(store):
    for key, decisions in {
        A: [(1, 1.0, "allow", "ann mail.send"), (2, 3.0, "deny", "bob 100% {é}")],
        B: [(1, 3.0, "allow", "ann files.read")],
        OTHER_TENANTS_A: [(1, 2.0, "allow", "ann")],
    }.items():
        write(store, key, summary=summary())
        store.index([IndexEntry(key, store.events(key, 0, 1)[0], 0, 1, set(), [], decisions)])

    def found(limit=9, **query):
        return store.decisions("acme", AuditQuery(**query), limit)

    read, denied, sent = every = [(3.0, "b", 1), (3.0, "a", 2), (1.0, "a", 1)]
    assert found() == every
    assert found(1, after=read) == found(decision="deny") == found(text="% {é}") == [denied]
    assert found(text="send ann") == found(until=3.0) == [sent]
    assert found(session="b") == found(since=3.0, text="ann") == [read]
    write(store, A, clear="derived")
    assert found() == [read]


def test_keys_lists_every_log_in_pages_with_or_without_a_summary(store):
    store.append([append(key) for key in (OTHER_TENANTS_A, B, A)] + [append(C, count=0)])
    assert store.keys(FIRST_KEY, 2) == [A, B]
    assert store.keys(B, 2) == [OTHER_TENANTS_A]


def test_only_active_sessions_are_unfinished(store):
    store.append([append(key, summary=summary(active=True)) for key in (OTHER_TENANTS_A, B, A)])
    write(store, C, summary=summary(state="WAITING_APPROVAL"))
    assert store.unfinished("host", FIRST_KEY, 2) == [A, B]
    assert store.unfinished("next host", B, 2) == [OTHER_TENANTS_A]
    write(store, A, summary=summary())
    assert store.unfinished("next host", FIRST_KEY, 9) == [B, OTHER_TENANTS_A]


def test_a_rescan_leaves_out_only_the_paused_sessions_that_its_host_owns(store):
    write(store, A, summary=summary(state="PAUSED", active=True))
    write(store, B, summary=summary(state="RUNNING", active=True))
    assert store.unfinished("host", FIRST_KEY, 9) == [A, B]
    assert store.unfinished("host", FIRST_KEY, 9, own_paused=False) == [B]
    assert store.unfinished("next host", FIRST_KEY, 9, own_paused=False) == [A, B]


def test_timers_come_in_order_of_time_and_then_of_key(store):
    timers = [(1.25, C), (2.5, A), (2.5, OTHER_TENANTS_A)]
    store.append([append(key, summary=summary(wake_at=time)) for time, key in reversed(timers)])
    write(store, B, summary=summary())
    assert store.timers((0, FIRST_KEY), 9) == timers
    assert store.timers(timers[0], 1) == timers[1:2]
    assert store.timers(timers[1], 9) == timers[2:]
    write(store, C, summary=summary())
    assert store.timers((0, FIRST_KEY), 9) == timers[1:]


def test_agents_are_counted_by_their_sessions_that_are_not_completed(store):
    write(store, A, summary=summary(agent="désk"))
    write(store, OTHER_TENANTS_A, summary=summary(agent="désk", state="FAILED"))
    write(store, B, summary=summary(agent="retired", state="COMPLETED"))
    assert store.agents() == {"désk": 2}


def test_open_schedules_are_listed_by_name_and_are_no_items(store):
    def named(name, open=True):
        return Row("schedules", name, b"{}", open)

    write(store, A, rows=[named("b"), named("c"), named("gone", open=False)])
    write(store, B, rows=[named("a\0😀"), named("b"), item("b", 1.0)])
    write(store, OTHER_TENANTS_A, rows=[named("b")])
    every = [("b", named("a\0😀")), ("a", named("b")), ("b", named("b")), ("a", named("c"))]
    assert store.schedules("acme", ("", ""), 9) == every
    assert store.schedules("acme", ("b", "a"), 1) == every[2:3]
    assert store.schedules("acme", ("", ""), 9, "b") == every[1:3]
    assert store.schedules("acme", ("c", ""), 9, "b") == []
    assert ids(store.open_items("acme", FIRST_ITEM, 9)) == ["b"]
