"""A session's actor: takes commands in order, commits what the kernel decides, and only then acts.

It never waits for the store. While a read or a commit is under way, commands gather in `_held`,
and are then decided together and committed as one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from tenure.actors.outbox import OutboxSender
from tenure.actors.ownership import Ownership
from tenure.actors.registry import Ask, SessionAddress, ignore, in_doubt, refuse
from tenure.cluster.placement import Placement
from tenure.journal import codec
from tenure.journal.loading import Loaded
from tenure.journal.writing import Write
from tenure.kernel import commands as c
from tenure.kernel import views
from tenure.kernel.decide import FROM_CALLERS, MAY_NEED_A_ROW, decide, row_needed
from tenure.kernel.errors import DependencyUnavailable, InternalError, TenureError
from tenure.kernel.events import TURN_RELEASED, Payload
from tenure.kernel.model import RowKey, TurnState
from tenure.kernel.rules import turns
from tenure.kernel.states import COMPLETED
from tenure.kernel.transaction import AttemptSpec, Signal, Transaction
from tenure.ports.runtime import Cancellable
from tenure.supervision.actor import Actor, Killed
from tenure.supervision.address import Request
from tenure.supervision.supervisor import backoff

if TYPE_CHECKING:
    from tenure.actors.system import System

_Replies = list[tuple[Request[Ask], Any, TenureError | None]]

COMMANDS_A_COMMIT = 256
RESIDENTS_MAX = 20_000
_CRASHES_A_REQUEST = 3
_BRIEFLY = 0.2


class _Reload(Killed):
    """The actor's state is no longer the store's, through no fault of its turn."""


class SessionActor(Actor):
    def __init__(
        self, system: System, address: SessionAddress, cause: BaseException | None
    ) -> None:
        super().__init__(system.ports.scheduler)
        self._system, self._address, self._key = system, address, address.key
        self._after_crash = cause is not None and not isinstance(cause, Killed)
        self._tenancy: Ownership | None = None
        self._refusal: TenureError | None = None
        self._damaged: Loaded | None = None
        """What could be read of a log that is damaged in its middle."""
        self._held: deque[Request[Ask]] = deque()
        self._busy = True
        self._recover: c.Recover | None = None
        self._wants_slot = self._suspect = self._winding_down = self._leaving = False
        self._placement: Placement | None = None
        self._post: OutboxSender | None = None
        self._committing: tuple[Write, Transaction, _Replies] | None = None
        self._deadline: Cancellable | None = None
        self._idle_check: Cancellable | None = None
        self._idle_check_at = self._used_at = 0.0
        self.attempt = 0
        """The turn's attempt that is in memory, running or suspended."""
        self._suspended = self._evicted = False

    def on_start(self) -> None:
        self._address.bind(self)
        read = partial(self._system.reader.load, self._key, self._system.host)
        load = partial(self._read, read, self._loaded)
        if self._address.on_written:
            self._address.after_write = partial(self.tell, load)
        else:
            load()

    def on_stop(self) -> None:
        self._fence()
        if self._idle_check:
            self._idle_check.cancel()
        self._system.slots.give_back(self._key)
        self._system.feed.forget(self._key)

    def on_receive(self, request: Request[Ask]) -> None:
        self._held.append(request)

    def on_idle(self) -> None:
        while not self._busy and self.alive:
            if self._evicted:
                self._fence()
            if self._held or self._has_own_work():
                self._advance()
            else:
                if self._leaving or self._suspended or not self.attempt:
                    self._consider_leaving()
                break

    def wind_down(self) -> None:
        """Suspends the turn, to go on at the next start."""
        self._winding_down = True
        self._fence()

    def shut_down(self) -> None:
        self.wind_down()
        self._leaving = True

    def backlog(self) -> int:
        return len(self._address.unanswered)

    def detail(self) -> dict[str, Any]:
        if self._refusal or not self._tenancy or not (summary := self._tenancy.summary):
            return {"waiting_for": str(self._refusal or "The store.")}
        session, now = self._tenancy.session, self._system.ports.clock.now()
        return {
            "state": summary.state,
            "agent": summary.agent,
            "queued": summary.queued,
            "pending": summary.pending,
            "turn_seconds": now - session.turn.started_at if session.turn else None,
            "waiting_for": views.waiting_for(session),
        }

    # ---- Reading ----

    def _read(self, work: Callable[[], Any], then: Callable[[Any], None], tries: int = 0) -> None:
        def done(value: Any, error: BaseException | None) -> None:
            if isinstance(error, DependencyUnavailable):
                if tries:
                    self._address.refuse_callers(error)
                delay = backoff(tries, 0.02, 2.0, self._system.ports.randomness)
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
        self.offload(self._system.ports.readers, work, done)

    def _loaded(self, loaded: Loaded) -> None:
        system, head = self._system, loaded.head
        if head.taken_from(system.host):
            return self._relay_to(head.owner, wake=False)
        if loaded.damaged and loaded.mid_log_damage:
            self._refusal = codec.damaged(self._key, loaded.damaged[0], "is damaged or missing")
            self._damaged = loaded
            return None
        self._tenancy = Ownership(loaded, system.host, system.rules)
        if system.peers:
            self._placement = Placement(system.peers.roster, self._address, self._tenancy)
        if head.last_seq:
            ours = head.owner == system.host
            live = system.turn_host.live_runs(self._key)
            lingers = not ours and head.owner_is != "dead"
            self._recover = c.Recover(live, self._after_crash or not ours, lingers)
            summary = self._tenancy.summary
            if summary and (summary.wake_at or 0) > system.ports.clock.now():
                system.schedule(self._key, summary)
        return system.feed.nudge(self._key)

    def _look_up(self, tenancy: Ownership) -> None:
        def found(rows: dict[RowKey, Payload | None]) -> None:
            tenancy.known.update(rows | tenancy.known)

        needs = (_unknown_row(tenancy, each) for each in islice(self._held, COMMANDS_A_COMMIT))
        wanted = [need for need in needs if need]
        self._read(partial(self._system.reader.rows, self._key, wanted), found)

    # ---- Deciding ----

    def _has_own_work(self) -> bool:
        if not (self._recover or self._winding_down or self._placement) or not self._tenancy:
            return False
        turn = self._tenancy.session.turn
        suspending = self._winding_down and turn and turn.attempt
        return bool(self._recover or suspending or (self._placement and self._placement.may_move()))

    def _advance(self) -> None:
        self._used_at = self.scheduler.monotonic()
        if self._refusal:
            self._refuse_or_delete(self._held.popleft(), self._refusal)
            return
        tenancy, system = self._tenancy, self._system
        assert tenancy
        if self._placement and self._placement.may_move():
            self._move(tenancy, self._placement.better_host())
            return
        change = tenancy.change(system.ports.clock.now())
        change.said, change.in_memory = system.feed.kept_text, self.attempt
        if self._recover:
            decide(change, self._recover)
            self._recover = None
            self._fill_slot(change)
        replies = self._decide_held(tenancy, change)
        if self._winding_down and (turn := change.session.turn) and turn.attempt:
            decide(change, c.Suspend(turn.attempt, "shutdown"))
        # Among several hosts, an answer given without a commit could be a fenced owner's.
        confirm = system.peers is not None and _need_truth(replies)
        if write := tenancy.write(change, confirm):
            self._commit(write, change, replies)
        elif replies or not self._held:
            self._act(change, replies)
        elif self._held[0].open:
            self._look_up(tenancy)

    def _refuse_or_delete(self, request: Request[Ask], refusal: TenureError) -> None:
        """A damaged session can still be deleted, but a sub-agent only with those that need it."""

        def committed(written: bool, error: BaseException | None) -> None:
            if written:
                request.answer()
            elif error:
                refuse(request, in_doubt(str(error)))
            self.exit(_Reload("The damaged session was to be deleted."))

        command, loaded = request.message.command, self._damaged
        if not (loaded and request.open and isinstance(command, c.Control) and command.deletes):
            return refuse(request, refusal)
        is_awaited = command.verb == "delete" and "parent" in loaded.session.about
        if is_awaited or self._system.turn_host.live_runs(self._key):
            return refuse(request, refusal)
        self._busy = True
        erasure = Ownership(loaded, self._system.host, self._system.rules).erase()
        return self._system.commit(self._address, erasure, committed)

    def _decide_held(self, tenancy: Ownership, change: Transaction) -> _Replies:
        held, slots = self._held, self._system.slots
        replies: _Replies = []
        while held and not change.erased and len(replies) < COMMANDS_A_COMMIT:
            request = held[0]
            command, origin, _, _, root = request.message
            if type(command) in MAY_NEED_A_ROW and request.open and _unknown_row(tenancy, request):
                break
            held.popleft()
            if not request.open:
                continue
            if root and root.partition(":")[0] != change.session.about.get("nonce"):
                replies.append((request, None, None))
                continue
            if type(command) is c.Send and slots.contended:
                backlog = slots.backlog(self._key.tenant)
                change.overloaded = backlog >= self._system.limits.backlog_max
            try:
                replies.append((request, decide(change, command, origin), None))
            except TenureError as refusal:
                replies.append((request, None, refusal))
            except Exception as error:
                request.crashes += 1
                if request.crashes >= _CRASHES_A_REQUEST:
                    request.answer(error=InternalError(f"The call crashed its session: {error!r}"))
                raise
            self._fill_slot(change)
        return replies

    def _fill_slot(self, change: Transaction) -> None:
        """Holds a slot while an attempt runs. Between two turns, the session lines up again."""
        session, slots = change.session, self._system.slots
        if session.turn and session.turn.attempt:
            if self._suspect:
                self._review(change, session.turn)
            return
        ready_at = turns.ready_at(session)
        if ready_at and ready_at > change.now and self._tenancy:
            # The timers may have passed this time already, before the clock stepped back.
            self._system.schedule(self._key, self._tenancy.summary)
        ready = ready_at is not None and ready_at <= change.now and not self._winding_down
        ready = ready and session.agent in self._system.rules.agents
        ready = ready and not (self._placement and self._placement.better_host())
        if not (ready and self._wants_slot):
            slots.give_back(self._key)
        self._suspect = turns.is_suspect(session)
        # A cancelled turn has only to clean up, which must not wait behind other turns.
        exempt = session.turn and session.turn.cancelling and not (self._suspect or slots.closed)
        if exempt:
            slots.give_back(self._key)
        deaths = session.turn.deaths if session.turn else 0
        self._wants_slot = ready and not exempt and not slots.take(self._key, deaths)
        if ready and not self._wants_slot:
            decide(change, c.Run(self._suspect and slots.quarantine.is_alone(self._key)))

    def _review(self, change: Transaction, turn: TurnState) -> None:
        """A running suspect leaves the quarantine with a result, or is released by it."""
        slots, quarantine = self._system.slots, self._system.slots.quarantine
        if quarantine.take_release(self._key) and turn.deaths and not slots.held_by_released:
            forgiven = {"turn": turn.number, "deaths": turn.deaths - 1}
            decide(change, c.Mark(turn.attempt, TURN_RELEASED, forgiven))
        self._suspect = turns.is_suspect(change.session)
        if not self._suspect:
            quarantine.leave(self._key)

    # ---- Committing, then acting ----

    def _commit(self, write: Write, change: Transaction, replies: _Replies) -> None:
        for request, _, _ in replies:
            if type(request.message.command) in FROM_CALLERS:
                write.for_callers = True
                request.taken += 1
        self._busy, self._committing = True, (write, change, replies)
        self._system.commit(self._address, write, self._committed)

    def _committed(self, written: bool, error: BaseException | None) -> None:
        """Called even if this incarnation has died meanwhile."""
        if written:
            return self.handle(self._act_on_commit)
        if error is None:
            return self.exit(_Reload("Another owner has written to the session."))
        assert self._committing
        for request, _, _ in self._committing[2]:
            request.taken -= request.message.from_caller
        if isinstance(error, DependencyUnavailable):
            self._address.refuse_callers(error)
            return self.exit(_Reload(error.message))
        self._address.refuse_callers(InternalError(f"The store refused a write: {error}"))
        return self.exit(error)

    def _act_on_commit(self) -> None:
        assert self._tenancy and self._committing
        write, change, replies = self._committing
        self._busy, self._committing = False, None
        self._tenancy.written(write)
        self._act(change, replies)

    def _act(self, change: Transaction, replies: _Replies) -> None:
        for action in change.actions:
            if isinstance(action, Signal):
                self._signal(action)
            else:
                self._start(action)
        turn = change.session.turn
        if self.attempt and not turn:
            self._drop_attempt()
        elif self.attempt and turn and not turn.attempt and not self._suspended:
            self._suspended = True
            self._system.waiting.add(self._key, partial(self.tell, self._evict))
        for request, value, error in replies:
            request.answer(value, error)
        if change.session.letters:
            self._post = self._post or OutboxSender(self, self._address, self._system.directory)
            self._post.deliver(change.session.letters)

    def _start(self, spec: AttemptSpec) -> None:
        if self.attempt:
            self._signal(Signal("fence"))
        self.attempt = spec.attempt
        self._system.runner.start(spec, self._system.turn_host.lease())
        if spec.cancelled:
            self._set_deadline()

    def _signal(self, signal: Signal) -> None:
        if not self.attempt:
            return
        self._system.runner.signal(self._key, signal)
        if signal.call:
            return
        if signal.verb in ("cancel", "drain"):
            self._set_deadline()
        elif signal.verb == "resume":
            self._stop_waiting()
        elif signal.verb == "fence":
            self._drop_attempt()

    def _set_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        overdue = partial(self._address.call, Ask(c.Overdue(self.attempt)), ignore)
        self._deadline = self.after(self._system.limits.cancel_timeout, overdue)

    def _evict(self) -> None:
        """The fence waits for `on_idle`, since a commit under way may be resuming the attempt."""
        self._evicted = self._suspended

    def _fence(self) -> None:
        parked = self._suspended
        self._signal(Signal("fence"))
        if parked:
            self._system.feed.park(self._key)

    def _stop_waiting(self) -> None:
        if self._suspended:
            self._system.waiting.discard(self._key)
        self._suspended = self._evicted = False

    def _drop_attempt(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._stop_waiting()
        self._system.runner.forget(self._key)
        self.attempt, self._deadline = 0, None

    # ---- Moving to another host ----

    def _move(self, tenancy: Ownership, target: str | None) -> None:
        def released(written: bool, error: BaseException | None) -> None:
            if self.alive:
                self._relay_to(target if written else None, wake=unfinished)

        summary = tenancy.summary
        unfinished = bool(summary and (summary.active or summary.wake_at is not None))
        self._busy = True
        if tenancy.head.owner == self._system.host and tenancy.head.last_seq:
            self._system.commit(self._address, tenancy.release(), released)
        else:
            released(True, None)

    def _relay_to(self, host: str | None, *, wake: bool) -> None:
        if wake:
            self._address.call(Ask(c.Wake()), ignore)
        self._system.directory.hand_over(self._address, host)

    # ---- Leaving memory ----

    def _consider_leaving(self) -> None:
        if self._address.unanswered:
            return None
        if self._leaving:
            return self._checkpoint_and_exit()
        if self._wants_slot or (self._post and self._post.writing_to):
            return None
        if self._waits_inside_an_effect():
            return None
        due = self._used_at + self._patience()
        now = self.scheduler.monotonic()
        if due <= now:
            self._system.directory.leave(self._address)
            self.exit()
        elif self._idle_check is None or due < self._idle_check_at:
            if self._idle_check:
                self._idle_check.cancel()
            self._idle_check, self._idle_check_at = self.after(due - now, self._check_idle), due
        return None

    def _waits_inside_an_effect(self) -> bool:
        """A replay would enter that effect again, which a slow person is no reason for."""
        turn = self._tenancy.session.turn if self._tenancy else None
        return bool(self._suspended and turn and turn.waiting_effects)

    def _check_idle(self) -> None:
        self._idle_check = None

    def _patience(self) -> float:
        """How long to stay with nothing to do. A turn that is out of memory may wait for days."""
        session = self._tenancy.session if self._tenancy else None
        if session is None or not session.about:
            return 0.0
        timeout = self._system.limits.idle_timeout
        crowded = self._system.directory.size > RESIDENTS_MAX
        if not self._suspended and (session.turn or session.state is COMPLETED or crowded):
            return min(timeout, _BRIEFLY)
        return timeout

    def _checkpoint_and_exit(self) -> None:
        if self._tenancy:
            change = self._tenancy.change(self._system.ports.clock.now())
            if write := self._tenancy.write(change, leaving=True):
                return self._commit(write, change, [])
        self._system.directory.leave(self._address)
        return self.exit()


def _unknown_row(tenancy: Ownership, request: Request[Ask]) -> RowKey | None:
    ask = request.message
    # A forwarded call may have been on its way for so long that its own resend has overtaken it.
    resent = ask.resent or ask.forwarded or request.deliveries > 1
    need = row_needed(ask.command, ask.origin, resent=resent)
    if need is None or need in tenancy.known or need in tenancy.session.rows:
        return None
    return need if tenancy.head.last_seq else None


def _need_truth(replies: _Replies) -> bool:
    asks = (request.message for request, _, _ in replies)
    return any(
        ask.from_caller or type(ask.command) in (c.Confirm, c.Letter, c.Wake) for ask in asks
    )
