"""The store, blobs and leases, in memory. The first two pass the stores' contract suite."""

import json
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf

from tenure.kernel.model import TITLE
from tenure.kernel.results import TenantInfo
from tenure.ports.cluster import Member
from tenure.ports.store import Head, StoreDown, require_tenant


@dataclass
class _Kept:
    head: Head = field(default_factory=Head)
    batch: str | None = None
    events: dict = field(default_factory=dict)
    rows: dict = field(default_factory=dict)
    summary: object = None
    checkpoint: object = None
    hashed: bool = False
    indexed: tuple | None = None
    endings: tuple = ()
    decisions: tuple = ()
    behind: bool = False


_NOTHING = _Kept()


def _totals(name, summaries):
    states = Counter(each.state for each in summaries)
    counts = (states[state] for state in ("RUNNING", "PAUSED", "FAILED"))
    queued, pending = sum(s.queued for s in summaries), sum(s.pending for s in summaries)
    return TenantInfo(name, *counts, queued, pending)


def _title(kept):
    return json.loads(kept.rows[TITLE].body)["title"] if TITLE in kept.rows else None


def _matches(kept, query, terms):
    summary, times = kept.summary, [kept.summary.updated_at]
    if query.outcome:
        times = [at for outcome, at in kept.endings if outcome == query.outcome]
    since, until = query.since or -inf, inf if query.until is None else query.until
    return (
        query.state in (None, summary.state, summary.substate)
        and query.agent in (None, summary.agent)
        and (query.archived or not summary.archived)
        and any(since <= at < until for at in times)
        and set(terms) <= (kept.indexed[1] if kept.indexed else set())
    )


class Database:
    """What outlasts every process."""

    def __init__(self, now=lambda: 0.0):
        self.sessions = {}
        self.host_log, self.tokens, self.access_log = [], {}, {}
        self.rate_notes = {}
        self.lock = threading.Lock()
        self.leases = MemoryLeases(now)


class MemoryStore:
    def __init__(self, database):
        self._database, self._closed = database, False

    def append(self, appends):
        for append in appends:
            self._kept(append.key)
        with self._database.lock:
            return [self._append(append) for append in appends]

    def _append(self, append):
        kept = self._kept(append.key)
        if kept.batch == append.batch:
            return True
        if not self._still_at(kept.head, append.after):
            return False
        if any(("inputs", id) in kept.rows for id in append.new_inputs):
            return False
        new = _Kept(append.head, append.batch, dict(kept.events))
        if append.clear == "all":
            new.events.clear()
        if not append.clear:
            new.rows, new.summary, new.checkpoint = dict(kept.rows), kept.summary, kept.checkpoint
            new.indexed, new.endings, new.behind = kept.indexed, kept.endings, kept.behind
            new.decisions = kept.decisions
        new.behind |= bool(append.summary)
        if append.set_aside:
            first, last = append.set_aside
            new.events = {seq: v for seq, v in new.events.items() if not first <= seq <= last}
        new.events.update((event.seq, event) for event in append.events)
        new.rows.update(((row.table, row.id), row) for row in append.rows)
        new.summary = append.summary or new.summary
        new.checkpoint = append.checkpoint or new.checkpoint
        self._database.sessions[append.key] = new
        return True

    def _still_at(self, head, expected):
        return (head.epoch, head.last_seq) == (expected.epoch, expected.last_seq)

    def head(self, key):
        head = self._kept(key).head
        return head._replace(owner_is=self._database.leases.status(head.owner))

    def checkpoint(self, key):
        return self._kept(key).checkpoint

    def events(self, key, after, limit):
        return [event for seq, event in self._kept(key).events.items() if seq > after][:limit]

    def events_at(self, key, seqs):
        events = self._kept(key).events
        return [events[seq] for seq in sorted(set(seqs)) if seq in events]

    def row(self, key, table, id):
        row = self._kept(key).rows.get((table, id))
        return row and row.body

    def rows(self, key, table, last=None, before=None):
        rows = sorted(row for row in self._kept(key).rows.values() if row.table == table)
        rows = [row for row in rows if before is None or row.id < before]
        return rows if last is None else rows[max(0, len(rows) - last) :]

    def summary(self, key):
        return self._kept(key).summary

    def sessions(self, tenant, query, limit, terms=()):
        found = [
            (key.id, kept.summary, _title(kept))
            for key, kept in self._all(require_tenant(tenant))
            if kept.summary and key.id.startswith(query.prefix) and _matches(kept, query, terms)
        ]
        if query.order == "id":
            return [row for row in found if row[0] > query.after][:limit]
        cursor = inf if query.after_updated_at is None else query.after_updated_at, query.after
        found.sort(key=lambda row: (row[1].updated_at, row[0]), reverse=True)
        return [row for row in found if (row[1].updated_at, row[0]) < cursor][:limit]

    def count_sessions(self, tenant, query, terms=()):
        return len(self.sessions(tenant, query, None, terms))

    def tenants(self, first, limit, waiting):
        by_name = defaultdict(list)
        for key, kept in self._all():
            if kept.summary and key.tenant >= first:
                by_name[key.tenant].append(kept.summary)
        found = [_totals(name, summaries) for name, summaries in by_name.items()]
        wanted = [t for t in found if not waiting or t.paused or t.failed or t.queued or t.pending]
        return wanted[:limit]

    def backlog(self, start, limit):
        return [key for key, kept in self._all() if key >= start and kept.behind][:limit]

    def index_entry(self, key):
        return self._kept(key).indexed

    def index(self, entries):
        with self._database.lock:
            return list(map(self._index, entries))

    def _index(self, entry):
        kept = self._kept(entry.key)
        seq = kept.indexed[0] if kept.indexed else 0
        if taken := seq == entry.after and kept.events.get(entry.first.seq) == entry.first:
            kept.indexed, kept.endings = (entry.seq, entry.terms), (*kept.endings, *entry.endings)
            kept.decisions += tuple(entry.decisions)
            kept.behind &= kept.head.last_seq != entry.seq
        return taken

    def decisions(self, tenant, query, limit):
        since, until = query.since or -inf, inf if query.until is None else query.until
        found = [
            (time, key.id, seq)
            for key, kept in self._all(require_tenant(tenant))
            for seq, time, decision, words in kept.decisions
            if query.session in (None, key.id) and query.decision in (None, decision)
            if since <= time < until and all(word in words for word in (query.text or "").split())
        ]
        return sorted((each for each in found if each < (query.after or (inf,))), reverse=True)[
            :limit
        ]

    def open_items(self, tenant, after, limit):
        found = sorted(
            ((json.loads(row.body)["requested_at"], key.id, row.id), row)
            for key, kept in self._all(require_tenant(tenant))
            for row in kept.rows.values()
            if row.open and row.table == "items"
        )
        return [(place[1], row) for place, row in found if place > after][:limit]

    def schedules(self, tenant, after, limit, name=None):
        found = sorted(
            ((row.id, key.id), row)
            for key, kept in self._all(require_tenant(tenant))
            for row in kept.rows.values()
            if row.open and row.table == "schedules" and name in (None, row.id)
        )
        return [(place[1], row) for place, row in found if place > after][:limit]

    def keys(self, after, limit):
        return [key for key, kept in self._all() if key > after and kept.head.last_seq][:limit]

    def unfinished(self, host, after, limit, own_paused=True):
        return [
            key
            for key, kept in self._all()
            if key > after and kept.summary and kept.summary.active
            if not self.head(key).owned_elsewhere(host)
            if own_paused or (kept.summary.state, kept.head.owner) != ("PAUSED", host)
        ][:limit]

    def timers(self, after, limit):
        timers = [(kept.summary.wake_at, key) for key, kept in self._all() if kept.summary]
        return sorted(timer for timer in timers if timer[0] is not None and timer > after)[:limit]

    def census(self):
        by_state = {}
        for summary in (kept.summary for _, kept in self._all() if kept.summary):
            by_state.setdefault(summary.state, []).append((1, summary.queued, summary.pending))
        return [(state, *map(sum, zip(*rows, strict=True))) for state, rows in by_state.items()]

    def agents(self):
        summaries = (kept.summary for _, kept in self._all() if kept.summary)
        return Counter(each.agent for each in summaries if each.state != "COMPLETED")

    def deleted(self, limit):
        return [key for key, kept in self._all() if not (kept.head.last_seq or kept.hashed)][:limit]

    def anonymize(self, keys):
        with self._database.lock:
            for kept in map(self._kept, keys):
                if kept is not _NOTHING and not kept.head.last_seq:
                    kept.head, kept.hashed = Head(kept.head.epoch), True

    def scrub(self):
        return True

    def set_rate_note(self, limit, host, body, now, ttl):
        self.probe()
        notes = self._database.rate_notes.get(limit, {})
        kept = {other: note for other, note in notes.items() if note[1] >= now}
        self._database.rate_notes[limit] = kept | {host: (body, now + ttl)}

    def rate_notes(self, limit):
        return [body for _, (body, _) in sorted(self._database.rate_notes.get(limit, {}).items())]

    def log_host(self, body):
        self.probe()
        self._database.host_log.append(body)

    def host_log(self, last):
        return list(enumerate(self._database.host_log, 1))[::-1][:last][::-1]

    def log_access(self, seq, body):
        self.probe()
        self._database.access_log.setdefault(seq, body)

    def access_log(self, start):
        self.probe()
        return sorted(each for each in self._database.access_log.items() if each[0] >= start)

    def set_token(self, digest, body):
        self.probe()
        self._database.tokens[digest] = body

    def token(self, digest):
        return dict(self.tokens()).get(digest)

    def tokens(self):
        self.probe()
        return sorted(each for each in self._database.tokens.items() if each[1] is not None)

    def probe(self):
        if self._closed:
            raise StoreDown("The store is closed.")

    def close(self):
        self._closed = True

    def _kept(self, key):
        self.probe()
        require_tenant(key.tenant)
        return self._database.sessions.get(key, _NOTHING)

    def _all(self, tenant=None):
        self.probe()
        sessions = self._database.sessions
        return [(key, sessions[key]) for key in sorted(sessions) if tenant in (None, key.tenant)]


class MemoryBlobs:
    def __init__(self):
        self._blobs = defaultdict(dict)

    def put(self, key, name, data):
        self._blobs[key][name] = data

    def get(self, key, name):
        return self._blobs[key].get(name)

    def names(self, key):
        return sorted(self._blobs[key])

    def delete(self, key, names):
        for name in names:
            self._blobs[key].pop(name, None)


class MemoryLeases:
    def __init__(self, now):
        self._now, self._leases, self._gone = now, {}, set()

    def renew(self, host, ttl, info):
        self._leases[host] = self._now() + ttl, info

    def leave(self, host):
        self._gone.add(host)

    def members(self):
        return [Member(host, self.status(host), info) for host, (_, info) in self._leases.items()]

    def status(self, host):
        if host in self._gone or host not in self._leases:
            return "dead"
        return "alive" if self._leases[host][0] > self._now() else "silent"
