"""The store: a log per session, conditional appends to it, and tables derived from it.

Every method blocks, and any thread may call it. A store keeps events as bytes, unread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from tenure.kernel.errors import DependencyUnavailable, InvalidArgument
from tenure.kernel.events import Payload, SessionKey
from tenure.kernel.results import TenantInfo
from tenure.kernel.views import Summary


class StoreDown(DependencyUnavailable):
    """The store cannot be used just now. Unless `maybe_written`, the call changed nothing.

    With `busy`, the store is up and gave up on this call alone, as for a lock or a time limit.
    """

    def __init__(
        self, message: str, suggestion: str = "", *, maybe_written: bool = False, busy: bool = False
    ) -> None:
        super().__init__(message, suggestion)
        self.maybe_written, self.busy = maybe_written, busy


class StoredEvent(NamedTuple):
    """An event or a checkpoint, as stored."""

    seq: int
    type: str
    body: bytes
    checksum: int


class Head(NamedTuple):
    """Where a session's log ends, and who may extend it. It outlives the session's deletion."""

    epoch: int = 0
    last_seq: int = 0
    owner: str | None = None
    owner_is: Literal["alive", "dead", "silent"] = "dead"
    """A `silent` host has let its lease run out, and may only be frozen or cut off."""

    def owned_elsewhere(self, host: str) -> bool:
        """Whether a live host other than `host` owns the session."""
        return self.last_seq > 0 and self.owner not in (None, host) and self.owner_is == "alive"


class Row(NamedTuple):
    """A row of a derived table, such as `inputs`, `turns`, `items` or `schedules`.

    An item is `open` while it waits for a person, and a schedule until it is removed.
    """

    table: str
    id: str
    body: bytes
    open: bool = False


class Append(NamedTuple):
    """One session's part of a commit. It takes effect only if the head is still `after`."""

    key: SessionKey
    batch: str
    """A unique id for this append, so that sending it again is harmless."""
    after: Head
    head: Head
    events: Sequence[StoredEvent] = ()
    rows: Sequence[Row] = ()
    summary: Summary | None = None
    checkpoint: StoredEvent | None = None
    clear: Literal["derived", "all"] | None = None
    """Delete the session's derived rows and checkpoint first, or with `all` its events too."""
    set_aside: tuple[int, int] | None = None
    """First move the events of this closed range of seqs to the table of damaged events."""
    new_inputs: Sequence[str] = ()
    """Ids that the session has taken to be new. None of them may have a row in `inputs` yet."""


class SessionQuery(NamedTuple):
    """Which sessions a listing has, and where its page starts. See `Runtime.sessions`."""

    state: str | None = None
    archived: bool = False
    prefix: str = ""
    agent: str | None = None
    metadata: Payload | None = None
    text: str | None = None
    since: float | None = None
    until: float | None = None
    outcome: str | None = None
    top_level: bool = False
    """Leave sub-agents out."""
    order: str = "id"
    after: str = ""
    after_updated_at: float | None = None
    """With the order `recent`, the `updated_at` that session `after` was listed with."""
    sender: str | None = None
    """Only the sessions to which this subject has sent an input."""
    scan_for_agent: bool = False
    """Find `agent` without the search index, for a caller that is not to write to it."""

    @property
    def indexed_agent(self) -> str | None:
        return None if self.scan_for_agent else self.agent

    @property
    def needs_index(self) -> bool:
        facts = self.indexed_agent, self.metadata, self.sender, self.top_level
        return bool(self.text or self.outcome or any(facts))


class AuditQuery(NamedTuple):
    """Which of the broker's decisions are wanted, and where a page starts. See `Runtime.audit`."""

    session: str | None = None
    decision: str | None = None
    text: str | None = None
    since: float | None = None
    until: float | None = None
    after: tuple[float, str, int] | None = None
    """The time, the session and the seq of the last decision of the page before."""


ItemPlace: TypeAlias = tuple[float, str, str]
"""Where an open item is in a listing: when it was asked, its session, and its id."""


class IndexEntry(NamedTuple):
    """What the search index is to have of a session, as of event `seq`."""

    key: SessionKey
    first: StoredEvent
    """The event that its log starts with. A prune or a deletion takes that away."""
    after: int
    """The seq of the entry that this one replaces, or 0."""
    seq: int
    terms: set[int]
    endings: Sequence[tuple[str, float]]
    """The outcome and the time of each turn that has ended since `after`."""
    decisions: Sequence[tuple[int, float, str, str]] = ()
    """The seq, the time, the verdict and the words of each of the broker's decisions since then."""


class EventLog(Protocol):
    """Each session's log of events, with its head and its latest checkpoint."""

    def append(self, appends: Sequence[Append]) -> list[bool]:
        """Commits appends, each for another session, in one durable transaction.

        True means that the append is in the log, by this call or an earlier one with its batch id.
        False means that the head had moved or that one of its `new_inputs` is not new. Nothing of
        that append was then written, and the others are not affected.
        """

    def head(self, key: SessionKey) -> Head: ...

    def checkpoint(self, key: SessionKey) -> StoredEvent | None: ...

    def events(self, key: SessionKey, after: int, limit: int) -> list[StoredEvent]: ...

    def events_at(self, key: SessionKey, seqs: Sequence[int]) -> list[StoredEvent]:
        """Those of these events that exist, in order of seq."""

    def keys(self, after: SessionKey, limit: int) -> list[SessionKey]:
        """Every tenant's sessions that have a log, in order, whatever the derived tables say."""

    def probe(self) -> None:
        """Commits a write of no consequence, to learn whether the store takes writes."""


class SessionStore(EventLog, Protocol):
    """The logs, and the rows and summaries that appends derive from them for quick look-up."""

    def row(self, key: SessionKey, table: str, id: str) -> bytes | None: ...

    def rows(
        self, key: SessionKey, table: str, last: int | None = None, before: str | None = None
    ) -> list[Row]:
        """A session's rows in order of id, or only the `last` so many `before` an id."""

    def summary(self, key: SessionKey) -> Summary | None: ...

    def sessions(
        self, tenant: str, query: SessionQuery, limit: int, terms: Sequence[int] = ()
    ) -> list[tuple[str, Summary, str | None]]:
        """A page of a tenant's sessions, with their titles.

        `terms` stands for the query's text, agent and the other indexed facts: a session's entry in
        the search index must have them all.
        """

    def count_sessions(
        self, tenant: str, query: SessionQuery, terms: Sequence[int] = ()
    ) -> int: ...

    def backlog(self, start: SessionKey, limit: int) -> list[SessionKey]:
        """The sessions from `start` on, in order, that the search index has yet to catch up with.

        An append with a summary puts its session here. So does a prune, which like an append that
        clears also drops the session's entry.
        """

    def index_entry(self, key: SessionKey) -> tuple[int, set[int]] | None:
        """The seq and the terms of a session's entry in the search index."""

    def index(self, entries: Sequence[IndexEntry]) -> list[bool]:
        """Stores each entry whose `first` event and `after` still hold, and says which those were.

        A session leaves the backlog if its log ends at the entry's seq.
        """

    def decisions(self, tenant: str, query: AuditQuery, limit: int) -> list[tuple[float, str, int]]:
        """The time, session and seq of the indexed decisions that match, the greatest first.

        A decision's words must have each word of the query's `text` somewhere in them.
        """

    def open_items(self, tenant: str, after: ItemPlace, limit: int) -> list[tuple[str, Row]]:
        """A tenant's open items with their session ids, in order of their places.

        An item's body is JSON, in which `requested_at` is a key other than the first.
        """

    def schedules(
        self, tenant: str, after: tuple[str, str], limit: int, name: str | None = None
    ) -> list[tuple[str, Row]]:
        """A tenant's open schedules with their session ids, in order of name and session id.

        With a `name`, it gives only those of that name.
        """

    def app_versions(self, tenant: str) -> dict[str, int]:
        """How many of a tenant's unfinished turns each version began. "" counts those with none."""

    def tenants(self, first: str, limit: int, waiting: bool) -> list[TenantInfo]:
        """The tenants that have sessions, in order from the name `first` on.

        With `waiting`, only those with a paused or failed session, an input or an open item.
        """


class WorkIndex(Protocol):
    """Finds the sessions that must be woken, over all tenants."""

    def unfinished(
        self, host: str, after: SessionKey, limit: int, own_paused: bool = True
    ) -> list[SessionKey]:
        """Active sessions in order, except those that a live host other than `host` owns.

        Without `own_paused`, the paused ones that `host` owns are left out too.
        """

    def at_work(self, after: SessionKey, limit: int) -> list[SessionKey]:
        """The sessions in order whose state allows for an unfinished turn."""

    def timers(self, after: tuple[float, SessionKey], limit: int) -> list[tuple[float, SessionKey]]:
        """Sessions that have a `wake_at`, in order of it and then of key."""


class HostRecords(Protocol):
    """What belongs to hosts and to no session: the log of `system.*` events, counts, and notes."""

    def log_host(self, body: bytes) -> None:
        """Appends to the host log, which has a seq of its own."""

    def host_log(self, last: int) -> list[tuple[int, bytes]]: ...

    def census(self) -> list[tuple[str, int, int, int]]:
        """For each state, over all tenants: its sessions, their waiting inputs and open items."""

    def agents(self) -> dict[str, int]:
        """For each agent, over all tenants: how many of its sessions are not completed."""

    def set_rate_note(self, limit: str, host: str, body: bytes, now: float, ttl: float) -> None:
        """Replaces the host's note of the calls that count toward a shared limit's `per_minute`.

        It is durable, and drops the other hosts' notes that have expired.
        """

    def rate_notes(self, limit: str) -> list[bytes]:
        """In order of host."""


class TokenStore(Protocol):
    """What each bearer token grants, under the token's hash."""

    def set_token(self, digest: str, body: bytes | None) -> None:
        """Stores a token's grant, or with None removes it."""

    def token(self, digest: str) -> bytes | None: ...

    def tokens(self) -> list[tuple[str, bytes]]:
        """Every token's hash and grant, in order of hash."""


class AccessLog(Protocol):
    """The changes to what extensions may do, with seqs from 1. Nothing is ever taken out."""

    def log_access(self, seq: int, body: bytes) -> None:
        """Stores an entry durably, unless that seq is taken."""

    def access_log(self, start: int) -> list[tuple[int, bytes]]:
        """The entries from the seq `start` on, in order."""


class ErasableStore(EventLog, TokenStore, Protocol):
    """The logs and tokens, and the removal of the last traces of a deleted session."""

    def deleted(self, limit: int) -> list[SessionKey]:
        """The first deleted sessions, in order, whose heads still bear their ids."""

    def anonymize(self, keys: Sequence[SessionKey]) -> None:
        """Files the heads of those that are deleted under a keyed hash, in place of their ids.

        Such a head loses its owner. To `head` and `append` it is otherwise as it was.
        """

    def scrub(self) -> bool:
        """Clears deleted rows from the files that Tenure manages. False if a reader prevents it."""


class Store(SessionStore, AccessLog, WorkIndex, HostRecords, ErasableStore, Protocol):
    """All that a store adapter provides. Each user of it asks for only the part that it needs."""

    def close(self) -> None: ...


FIRST_KEY = SessionKey("", "")
"""Sorts before every session."""
AFTER_ALL_IDS = "\U0010ffff" * 257


def require_tenant(tenant: str) -> str:
    """Refuses an empty tenant, so that no query can run across tenants by mistake."""
    if not tenant:
        raise InvalidArgument("A store call must name a tenant.", "Embedded use has 'default'.")
    return tenant
