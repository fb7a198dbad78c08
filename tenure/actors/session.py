"""A session's actor: decides its commands in order, commits the events, and only then acts.

Its one queue is the unanswered requests at its address, which outlive it. It never waits for the
store: while a read or a commit is under way, requests gather there, and are then decided together
and committed as one. So whenever the actor is not busy, all that is in the queue is undecided.

A host takes ownership of a session with its first commit, which raises the epoch and so fences the
last owner. Until that commit is through, the actor has only read, and must not act or answer.

Each round is `on_idle`, `_advance` and `_commit`, and then `_committed`, `_written` and `_act`.
The actor leaves starting a turn to its `TurnSlot`, and directing one to its `AttemptHandle`.

An input is decided as if its id were new, and the append checks that. If it was not, the store
refuses the append, and the actor reads its state again and decides the same requests anew.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from tenure.actors.attempt_handle import AttemptHandle
from tenure.actors.registry import Ask, SessionAddress, ignore, in_doubt, refuse
from tenure.actors.session_parts import SessionParts, SessionPlacement
from tenure.actors.turn_slot import TurnSlot
from tenure.actors.wiring import Notice
from tenure.journal import codec
from tenure.journal.loading import Loaded
from tenure.journal.writing import Write
from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel import views
from tenure.kernel.command_table import name_of
from tenure.kernel.decide import MAY_NEED_A_ROW, decide, row_needed
from tenure.kernel.errors import DependencyUnavailable, InternalError, TenureError
from tenure.kernel.events import Payload
from tenure.kernel.model import RowKey, SessionState, dump
from tenure.kernel.rules import turns
from tenure.kernel.states import COMPLETED
from tenure.kernel.transaction import Transaction
from tenure.ports.runtime import Cancellable
from tenure.ports.store import Head
from tenure.supervision.actor import Actor, Killed
from tenure.supervision.address import OpenRequest
from tenure.supervision.supervisor import backoff

if TYPE_CHECKING:
    from tenure.actors.input_checks import InputChecks
    from tenure.actors.outbox import OutboxSender
    from tenure.actors.shares import Shares

_Replies = Sequence[tuple[OpenRequest[Ask], Any, TenureError | None]]
"""Decided requests, each with its value or its refusal."""

COMMANDS_PER_COMMIT = 256
RESIDENTS_MAX = 20_000
"""With more sessions than this in memory, an idle one leaves soon."""
CHECKPOINT_WEIGHT = 64 * 1024
"""A checkpoint is due once the events after the last one weigh this much."""
ROWS_REMEMBERED = 64
LOOK_UPS_AFTER_A_DUPLICATE = 64
"""Duplicates come in runs, and a refused append costs more than a read. So ids are then read."""
_CRASHES_PER_REQUEST = 3
_SHORT_IDLE_TIMEOUT = 0.2


class _Reload(Killed):
    """The actor's state is no longer the store's, through no fault of its turn."""


class SessionActor(Actor):
    """One session in memory. `cause` is what the incarnation before this one died of."""

    __slots__ = (
        "_address", "_after_crash", "_attempt", "_busy", "_checkpoint_size", "_damaged", "_epoch",
        "_head", "_idle_check", "_idle_check_at", "_input_checks", "_key", "_known", "_leaving",
        "_look_ups", "_outbox", "_parts", "_placement", "_recover", "_refusal", "_replies",
        "_session", "_slot", "_summary", "_tail_weight", "_transaction", "_used_at",
        "_winding_down",
    )  # fmt: skip

    def __init__(
        self, parts: SessionParts, address: SessionAddress, cause: BaseException | None
    ) -> None:
        super().__init__(parts.scheduler)
        self._parts, self._address, self._key = parts, address, address.key
        self._after_crash = cause is not None and not isinstance(cause, Killed)
        self._busy = True
        """A read or a commit is under way."""
        self._adopt(Loaded(SessionState(self._key), Head()))
        self._epoch = 0
        """The epoch that this actor's commits carry."""
        self._look_ups = 0
        """How many more times input ids are to be read before they are decided."""
        self._refusal: TenureError | None = None
        """Why no command can be decided, as when the log cannot be read."""
        self._recover: c.Recover | None = None
        """The command that the first transaction after a load starts with."""
        self._transaction: Transaction | None = None
        self._replies: _Replies = ()
        """What is being committed, and the answers that are to follow it."""
        self._attempt = AttemptHandle(self, parts, address)
        self._slot = TurnSlot(parts, self._key)
        self._winding_down = self._leaving = False
        """A stopping host first winds its sessions' turns down, and then has the actors leave."""
        self._placement: SessionPlacement | None = None
        self._outbox: OutboxSender | None = None
        self._input_checks: InputChecks | None = None
        self._idle_check: Cancellable | None = None
        self._idle_check_at = self._used_at = 0.0

    def on_start(self) -> None:
        """Loads the session, after any commit that the last incarnation has left under way."""
        self._address.bind(self)
        load = partial(self._load, self._loaded)
        if not self._parts.journal.after_write(self._key, partial(self.tell, load)):
            load()

    def on_stop(self) -> None:
        self._fence()
        if self._idle_check:
            self._idle_check.cancel()
        self._parts.limiter.give_back(self._key)
        self._parts.hub.release(self._key)
        self._outbox = None  # It refers to this actor, and the cycle would outlive them.

    def deliver(self, request: OpenRequest[Ask]) -> None:
        """Wakes the actor for a request that is in its queue. A busy one looks when it is done."""
        if not self._busy:
            self.wake()

    def on_idle(self) -> None:
        """The main loop, run after every message: works until the queue is empty or it is busy."""
        while not self._busy and self.alive:
            if self._attempt.evicted:
                self._fence()
            if self._placement and self._placement.may_move(self._session, self._head):
                self._move(self._placement.better_host(self._session))
            elif (
                self._address.unanswered
                or self._recover
                or (self._winding_down and self._attempt_on_record())
            ):
                self._advance()
            else:
                self._input_checks = None
                if self._leaving or self._attempt.suspended or not self._attempt.number:
                    self._consider_leaving()
                break

    def on_receive(self, notice: Notice) -> None:
        """Takes a notice. If the hosts have changed, `on_idle` then moves the session as needed."""
        if notice is Notice.WIND_DOWN:
            self._wind_down()
        elif notice is Notice.HOSTS_CHANGED:
            self._slot.unheld_for = None
        elif notice is Notice.LEASE_LAPSED and self._attempt.number:
            self._address.call(Ask(c.CheckOwner(self._attempt.number)), ignore)

    def _wind_down(self) -> None:
        """Suspends the turn, to go on at the next start."""
        self._winding_down = True
        self._fence()

    def shut_down(self) -> None:
        self._wind_down()
        self._leaving = True

    def backlog(self) -> int:
        return len(self._address.unanswered)

    def detail(self) -> dict[str, Any]:
        session, summary = self._session, self._summary
        if self._refusal or not summary:
            return {"waiting_for": str(self._refusal or "The store.")}
        now = self._parts.clock.now()
        return {
            "state": summary.state,
            "agent": summary.agent,
            "queued": summary.queued,
            "pending": summary.pending,
            "turn_seconds": now - session.turn.started_at if session.turn else None,
            "waiting_for": views.waiting_for(session),
            "quarantined": turns.waits_in_quarantine(session),
        }

    # ---- Reading ----

    def _read(self, work: Callable[[], Any], then: Callable[[Any], None], tries: int = 0) -> None:
        """Reads on a thread, and goes on trying while the store is down."""

        def done(value: Any, error: BaseException | None) -> None:
            if isinstance(error, DependencyUnavailable):
                if tries:
                    self._address.refuse_callers(error)
                delay = backoff(tries, 0.02, 2.0, self._parts.randomness)
                self.after(delay, partial(self._read, work, then, tries + 1))
                return
            self._busy = False
            if isinstance(error, TenureError):
                self._refusal = error
            elif error:
                self._address.refuse_callers(InternalError(f"The session cannot be read: {error}"))
                raise error
            else:
                then(value)

        self._busy = True
        self.offload(self._parts.readers, work, done)

    def _load(self, then: Callable[[Loaded], None]) -> None:
        self._read(partial(self._parts.reader.load, self._key, self._parts.host), then)

    def _adopt(self, loaded: Loaded) -> None:
        """Takes what was read as the state in memory."""
        self._session, self._head = loaded.session, loaded.head
        self._summary = views.summary(self._session) if self._session.exists else None
        """The session's line in listings, as it was last written."""
        self._known: dict[RowKey, Payload | None] = {}
        """Rows that were looked up or written of late. Any other row is as the store has it."""
        self._damaged = loaded.damaged
        """The seqs that could not be read, which the next commit sets aside."""
        self._checkpoint_size, self._tail_weight = loaded.checkpoint_size, loaded.tail_weight

    def _loaded(self, loaded: Loaded) -> None:
        """Ends the start: gives way to a proxy if another host is the owner, or plans recovery."""
        parts, head = self._parts, loaded.head
        if head.owned_elsewhere(parts.host):
            return self._hand_over(head.owner, wake=False)
        self._adopt(loaded)
        self._epoch = head.epoch + 1
        if self._damaged and loaded.mid_log_damage:
            self._refusal = codec.damaged(self._key, self._damaged[0], "is damaged or missing")
            return None
        self._placement = parts.placement(self._address) if parts.placement else None
        if head.last_seq:
            ours = head.owner == parts.host
            live = parts.turn_host.live_runs(self._key)
            is_gone = head.owner_is == "dead" and not parts.turn_host.has_orphans
            may_still_land = not ours and not is_gone
            self._recover = c.Recover(live, self._after_crash or not ours, may_still_land)
            wake_at = self._summary.wake_at if self._summary else None
            if wake_at and wake_at > parts.clock.now():
                parts.note_timer(wake_at)
        return parts.hub.invalidate(self._key)

    def _reloaded(self, loaded: Loaded) -> None:
        """Undoes a refused transaction. If the log is as it was, the attempt can simply go on."""
        if loaded.damaged or loaded.head[:2] != self._head[:2]:
            return self.exit(_Reload("Another owner has written to the session."))
        self._abandon_transaction()
        self._adopt(loaded)
        self._look_ups = LOOK_UPS_AFTER_A_DUPLICATE
        # The transaction may have taken a slot, which the next decision puts right.
        return self._address.call(Ask(c.Wake()), ignore)

    def _look_up(self) -> None:
        """Has the inputs at the front of the queue checked, or reads the rows that it needs."""

        def checked() -> None:
            self._busy = False

        def found(rows: dict[RowKey, Payload | None]) -> None:
            self._known.update(rows | self._known)
            if self._look_ups and not any(rows.values()):
                self._look_ups -= 1

        front = [*islice(self._address.unanswered, COMMANDS_PER_COMMIT)]
        if self._input_checks and self._input_checks.run(self._session, front, checked):
            self._busy = True
            return
        needs = map(self._unknown_row, front)
        self._read(partial(self._parts.reader.rows, self._key, [*filter(None, needs)]), found)

    def _unknown_row(self, request: OpenRequest[Ask]) -> RowKey | None:
        """The stored row that the request's decision depends on, unless that is in memory."""
        ask = request.message
        # A forwarded call may have been under way for so long that its own resend has overtaken it.
        resent = ask.resent or ask.forwarded or request.taken > 0
        need = row_needed(ask.command, ask.origin, resent=resent)
        if need is None or need in self._known or need in self._session.rows:
            return None
        return need if self._head.last_seq else None

    def _awaits_check(self, tx: Transaction, request: OpenRequest[Ask]) -> bool:
        """Whether it is an input that has yet to be checked. If not, `tx` gets the finding."""
        from tenure.actors.input_checks import InputChecks  # Untyped agents start sooner.

        parts = self._parts
        checks = self._input_checks or InputChecks(self, parts.runner, parts.rules)
        self._input_checks, is_due = checks, checks.is_due(tx.session, request)
        refusal = checks.refusal(request)
        tx.misfit = (request.message.origin.request, refusal) if refusal else None
        return is_due

    # ---- Deciding ----

    def _attempt_on_record(self) -> int:
        """The attempt that the log shows as running, or 0."""
        turn = self._session.turn
        return turn.attempt if turn and not self._refusal else 0

    def _advance(self) -> None:
        """Decides what is waiting, and then commits it, acts on it, or reads what it needs."""
        self._used_at = self.scheduler.monotonic()
        if self._refusal:
            return self._refuse_or_delete(self._refusal)
        tx = self._begin()
        replies, new_inputs = self._decide_queue(tx)
        if self._winding_down and (turn := tx.session.turn) and turn.attempt:
            decide(tx, c.Suspend(turn.attempt, "shutdown"))
        if tx.events or tx.erased or self._must_write(replies):
            return self._commit(self._write(tx, new_inputs), tx, replies)
        # An input that is turned away has no append to check its id, and may be a duplicate.
        if not new_inputs and (replies or not self._address.unanswered):
            return self._act(tx, replies)
        return self._look_up()

    def _begin(self) -> Transaction:
        """A new transaction. The first one after a load starts with the session's recovery."""
        parts, session, now = self._parts, self._session, self._parts.clock.now()
        tx = Transaction(
            session, parts.rules, now, self._known, self._attempt.number, parts.hub.kept_text
        )
        if not self._summary:
            tx.owner = f"{parts.host}.{self._epoch}"
        if self._recover:
            if self._damaged:
                session.seq = self._damaged[1]
                tx.emit(e.SessionTruncated(*self._damaged))
            decide(tx, self._recover)
            self._recover = None
            if not self._attempt_on_record():
                self._fill_slot(tx)
        return tx

    def _decide_queue(self, tx: Transaction) -> tuple[_Replies, tuple[str, ...]]:
        """Decides requests from the front, as far as one that needs a row from the store.

        Also returns the ids of the inputs that it has taken to be new.
        """
        replies: list[tuple[OpenRequest[Ask], Any, TenureError | None]] = []
        new_inputs: tuple[str, ...] = ()
        for request in [*islice(self._address.unanswered, COMMANDS_PER_COMMIT)]:
            ask = request.message
            command = ask.command
            if not ask.root and self._parts.runner.typed_agents and self._awaits_check(tx, request):
                break
            if type(command) in MAY_NEED_A_ROW:
                if need := self._unknown_row(request):
                    if not self._may_assume_new(request):
                        break
                    new_inputs += (need[1],)
                if type(command) is c.Send and (
                    self._parts.limiter.contended or self._parts.shares
                ):
                    tx.overloaded = self._tenants_backlog() >= self._parts.limits.backlog_max
            elif ask.root and ask.root.partition(":")[0] != tx.session.created.nonce:
                replies.append((request, None, None))  # It is from a deleted session's attempt.
                continue
            try:
                replies.append((request, decide(tx, command, ask.origin), None))
            except TenureError as refusal:
                replies.append((request, None, refusal))
            except Exception as error:
                request.crashes += 1
                if request.crashes >= _CRASHES_PER_REQUEST:
                    request.answer(error=InternalError(f"The call crashed its session: {error!r}"))
                raise
            if not ((turn := tx.session.turn) and turn.attempt):
                self._fill_slot(tx)
                if tx.erased:
                    break
            elif self._slot.quarantined:
                self._slot.review_quarantine(tx, turn)
        return replies, new_inputs

    def _tenants_backlog(self) -> int:
        tenant, shares = self._key.tenant, self._parts.shares
        return self._parts.limiter.backlog(tenant) + (shares.backlog(tenant) if shares else 0)

    def _may_assume_new(self, request: OpenRequest[Ask]) -> bool:
        """Whether the request is an input that is likely to be new, and safe to decide twice.

        The actor's recovery and a release from quarantine would be lost with a refused append.
        Reading a heavy tail again would hold the turn up, and needs the blob store to be up.
        """
        if type(request.message.command) is not c.Send or request.taken or self._look_ups:
            return False
        is_heavy = self._tail_weight > CHECKPOINT_WEIGHT
        return self._head.epoch == self._epoch and not (self._slot.quarantined or is_heavy)

    def _refuse_or_delete(self, refusal: TenureError) -> None:
        """Refuses the queue, but lets a damaged session be deleted: a sub-agent only by cascade."""

        def settled(
            request: OpenRequest[Ask], _: Write, written: bool, error: BaseException | None
        ) -> None:
            if written:
                request.answer()
            elif error:
                refuse(request, in_doubt(str(error)))
            self.exit(_Reload("The damaged session was to be deleted."))

        deletable = self._damaged and not self._parts.turn_host.live_runs(self._key)
        verbs = ("cascade",) if self._session.created.parent else ("cascade", "delete")
        for request in list(self._address.unanswered):
            if deletable and name_of(request.message.command) in verbs:
                return self._submit(self._erasure(), partial(settled, request))
            refuse(request, refusal)
        return None

    def _fill_slot(self, tx: Transaction) -> None:
        """For a session with no running attempt: starts one if it has work and gets a slot."""
        if tx.session.turn:
            self._slot.reconsider(tx)
        self._slot.fill(tx, self._may_run(tx))

    def _may_run(self, tx: Transaction) -> bool:
        """Whether the session has a turn to start or resume, now and on this host."""
        session = tx.session
        ready_at = turns.ready_at(session)
        if ready_at is None:
            return False
        if ready_at > tx.now:
            # The timers may have passed this time already, before the clock stepped back.
            if self._summary and self._summary.wake_at is not None:
                self._parts.note_timer(self._summary.wake_at)
            return False
        if self._winding_down or session.agent not in self._parts.rules.agents:
            return False
        return not (self._placement and self._placement.better_host(session))

    # ---- Shared limits ----

    def standing(self) -> tuple[int, int, bool]:
        """For `Shares`: the attempt in memory, the priority, and whether a replay is at hand."""
        session, attempt = self._session, self._attempt.number
        due = attempt or self._slot.wanted or turns.awaited_limits(session)
        delayed = self._attempt.suspended or self._slot.quarantined or self._winding_down
        return attempt, turns.priority(session), bool(due and self.alive and not delayed)

    def _review_shares(self, shares: Shares) -> None:
        """A share may be granted just as the attempt leaves memory, and then wakes no one."""
        shares.review(self._key, in_line=bool(turns.awaited_limits(self._session)))
        could_run = self.alive and not (self._attempt.number or self._winding_down)
        if could_run and self._slot.needs_replay(self._session):
            self._address.call(Ask(c.Wake()), ignore)

    # ---- Committing ----

    def _must_write(self, replies: _Replies) -> bool:
        """Whether a transaction with no events needs a commit all the same.

        It does to take ownership, or to write a checkpoint that is due. Among several hosts it
        also does before an answer, since one given without a commit could be a fenced owner's.
        """
        if self._tail_weight > CHECKPOINT_WEIGHT and self._worth_checkpoint():
            return True
        if not self._head.last_seq or self._head.owner != self._parts.host:
            return bool(self._head.last_seq)
        asks = (request.message for request, _, _ in replies)
        return self._placement is not None and any(
            ask.from_caller or type(ask.command) in (c.CheckOwner, c.OutboxMessage, c.Wake)
            for ask in asks
        )

    def _worth_checkpoint(self) -> bool:
        """Whether the events since the last checkpoint outweigh it, so that costs stay linear."""
        return self._tail_weight > self._checkpoint_size and not self._attempt_on_record()

    def _write(self, tx: Transaction, new_inputs: tuple[str, ...] = ()) -> Write:
        """What to commit for a transaction: its events, and all that is derived from them."""
        session, events = tx.session, tx.events
        if tx.erased:
            self._session, self._summary = session, None
            return self._erasure(new_inputs)
        head = Head(self._epoch, session.seq, self._parts.host)
        write = Write(self._key, "", self._head, head, events, new_inputs=new_inputs)
        if events and len(events) == tx.steps:
            return write  # Nothing is derived from the end of a step.
        write.rows = session.take_rows()
        if self._damaged:
            write.clear, write.set_aside = "derived", self._damaged
            self._damaged = self._summary = None
        if session.exists and ((summary := views.summary(session)) != self._summary or tx.audited):
            write.summary = self._summary = summary
        if self._tail_weight > CHECKPOINT_WEIGHT and self._worth_checkpoint():
            write.checkpoint = dump(session)
        return write

    def _erasure(self, new_inputs: tuple[str, ...] = ()) -> Write:
        """The commit that deletes the session."""
        head = Head(self._epoch + 1, 0, self._parts.host)
        return Write(self._key, "", self._head, head, clear="all", new_inputs=new_inputs)

    def _commit(self, write: Write, tx: Transaction, replies: _Replies) -> None:
        for request, _, _ in replies:
            if request.message.from_caller:
                write.for_callers = True
                request.taken += 1
        self._transaction, self._replies = tx, replies
        self._submit(write, self._committed)

    def _submit(
        self, write: Write, then: Callable[[Write, bool, BaseException | None], None]
    ) -> None:
        self._busy, write.then = True, then
        self._parts.journal.submit(write)

    def _committed(self, write: Write, written: bool, error: BaseException | None) -> None:
        """Takes the store's answer, even if the actor has died, as the timers must still hear."""
        if written:
            if write.summary and write.summary.wake_at is not None:
                self._parts.note_timer(write.summary.wake_at)
            return self.handle(self._written, write)
        if error is None and write.new_inputs:
            return self.handle(self._load, self._reloaded)
        if error is None:
            return self.exit(_Reload("Another owner has written to the session."))
        self._abandon_transaction()
        if isinstance(error, DependencyUnavailable):
            self._address.refuse_callers(error)
            return self.exit(_Reload(error.message))
        self._address.refuse_callers(InternalError(f"The store refused a write: {error}"))
        return self.exit(error)

    def _abandon_transaction(self) -> None:
        """It is sure not to be stored, so its requests are as if they had never been decided."""
        for request, _, _ in self._replies:
            request.taken -= request.message.from_caller
        self._transaction, self._replies, self._slot.unheld_for = None, (), None

    def _written(self, write: Write) -> None:
        tx, replies = self._transaction, self._replies
        assert tx
        self._transaction, self._replies = None, ()
        self._busy, self._head = False, write.head
        self._tail_weight += write.weight
        if write.checkpoint is not None or tx.erased:
            self._checkpoint_size, self._tail_weight = write.checkpoint_size, 0
        if tx.erased:
            self._epoch, self._known = write.head.epoch, {}
        elif write.rows:
            self._known.update(write.rows)
            if len(self._known) > ROWS_REMEMBERED:
                self._known.clear()
        self._act(tx, replies)

    # ---- Acting on what is committed ----

    def _act(self, tx: Transaction, replies: _Replies) -> None:
        """Runs the transaction's actions, answers its requests, and sends the outbox."""
        session = tx.session
        if tx.actions or self._attempt.number:
            self._attempt.follow(tx)
        if self._parts.shares:
            self._review_shares(self._parts.shares)
        for request, value, error in replies:
            request.answer(value, error)
        if session.outbox:
            from tenure.actors.outbox import OutboxSender  # Most agents send nothing.

            self._outbox = self._outbox or OutboxSender(self, self._address, self._parts.registry)
            self._outbox.deliver(session.outbox)

    def _fence(self) -> None:
        """Stops the attempt in memory, if there is one. A later attempt replays its turn."""
        self._attempt.fence()
        if self._parts.shares:
            self._review_shares(self._parts.shares)

    # ---- Moving to another host ----

    def _move(self, target: str | None) -> None:
        """Gives the session up with a commit that leaves it to whoever takes it next."""

        def released(_: Write, written: bool, error: BaseException | None) -> None:
            if self.alive:
                self._hand_over(target if written else None, wake=unfinished)

        summary, head = self._summary, self._head
        unfinished = bool(summary and (summary.active or summary.wake_at is not None))
        if head.owner == self._parts.host and head.last_seq:
            self._submit(Write(self._key, "", head, head._replace(owner=None)), released)
        else:
            self._hand_over(target, wake=unfinished)

    def _hand_over(self, host: str | None, *, wake: bool) -> None:
        if wake:
            self._address.call(Ask(c.Wake()), ignore)
        self._parts.registry.hand_over(self._address, host)

    # ---- Leaving memory ----

    def _consider_leaving(self) -> None:
        """With the queue empty, leaves memory if the session has been idle for long enough."""
        if self._leaving:
            return self._checkpoint_and_leave()
        if self._slot.wanted or (self._outbox and self._outbox.sending_to):
            return None
        turn = self._session.turn
        if self._attempt.suspended and turn and turn.waiting_effects:
            return None  # A replay would enter that effect again, only because a person is slow.
        if turn and turns.awaited_limits(self._session):
            return None  # Its place in the queue is only in memory.
        due, now = self._used_at + self._idle_timeout(), self.scheduler.monotonic()
        if due <= now:
            self._leave()
        elif self._idle_check is None or due < self._idle_check_at:
            if self._idle_check:
                self._idle_check.cancel()
            self._idle_check, self._idle_check_at = self.after(due - now, self._check_idle), due
        return None

    def _check_idle(self) -> None:
        """`on_idle` follows this message, as it does any other, and makes the check."""
        self._idle_check = None

    def _idle_timeout(self) -> float:
        """How long to stay with nothing to do. A turn that is out of memory may wait for days."""
        session, timeout = self._session, self._parts.limits.idle_timeout
        if self._refusal or not session.exists:
            return 0.0
        crowded = self._parts.registry.size > RESIDENTS_MAX
        if not self._attempt.suspended and (session.turn or session.state is COMPLETED or crowded):
            return min(timeout, _SHORT_IDLE_TIMEOUT)
        return timeout

    def _checkpoint_and_leave(self) -> None:
        if self._refusal or not self._worth_checkpoint():
            return self._leave()
        tx = self._begin()
        write = self._write(tx)
        write.checkpoint = dump(self._session)
        return self._commit(write, tx, [])

    def _leave(self) -> None:
        self._parts.registry.leave(self._address)
        self.exit()
