"""One run of the agent function: the directives from its session, its gate, and how it ends.

An attempt that is `stopping` can start and record nothing. That is the fence: it is raised before
the agent's tasks are cancelled, so code that runs while they unwind finds every call shut. An
interrupt is milder. It reaches the agent in order, like a result, and leaves clean-up open.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from tenure.kernel import commands as c
from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.events import TurnEnded
from tenure.kernel.model import EFFECT, STEP, TIMER, Call
from tenure.kernel.rules.turns import CLOSED_REASON
from tenure.kernel.transaction import AttemptSpec, Directive
from tenure.turn.activity import Activity
from tenure.turn.base import BaseAttempt
from tenure.turn.channel import AttemptChannel
from tenure.turn.emitter import Emitter
from tenure.turn.environment import Environment
from tenure.turn.frames import BaseCall, Frame, current
from tenure.turn.internals import Task
from tenure.turn.port import Agent, CheckLease
from tenure.turn.replay import divergence
from tenure.turn.replay.causes import causes_of
from tenure.turn.replay.delivery import Delivery
from tenure.turn.replay.lookalikes import Lookalikes
from tenure.turn.replay.timers import Timeouts
from tenure.turn.scope import Scope
from tenure.values import exceptions
from tenure.values.data import to_data
from tenure.values.returns import returns_of

if TYPE_CHECKING:
    from tenure.turn.state import TurnState

GATE = "gate"
"""What a call watches while the session is paused, closing or being cancelled."""

_opening_state = threading.Lock()


class Attempt(BaseAttempt):
    """One run of the agent function. Parts that most turns do without are made when needed."""

    __slots__ = (
        "_draining", "_ending", "_held", "_lookalikes", "_misfit", "_moving", "_scope",
        "_seen_seq", "activity", "delivery", "emitter", "lease", "releases", "root", "runs",
        "shut", "state", "steered",
    )  # fmt: skip

    def __init__(self, env: Environment, spec: AttemptSpec, lease: int | None) -> None:
        super().__init__(env, spec)
        self.lease, self._held, self._draining = lease, False, False
        self.releases = 0
        """How often its session has been resumed from a pause."""
        self._moving = False
        self.shut = self.cancelling
        """New calls have to wait at the `gate`."""
        self.steered = spec.steered
        """Steering has come for this turn, and some may be unread."""

    def begin(self) -> None:
        super().begin()
        spec, self.activity = self.spec, Activity(self)
        self.delivery = Delivery(self, self.activity, self.apply_edits)
        self.emitter = Emitter(self.channel, spec)
        self.root: Frame | None = Frame(self, spec.root, None)
        self.state: TurnState | None = None
        self.runs = 0
        self._seen_seq = spec.attempt
        self._ending: TurnEnded | None = None
        self._misfit: str | None = None
        self._scope: Scope | None = None
        self._lookalikes: Lookalikes | None = None

    @property
    def scope(self) -> Scope:
        self._scope = self._scope or Scope(self, self.activity, self.timers)
        return self._scope

    @property
    def timers(self) -> Timeouts:
        return self.delivery.timers

    @property
    def lookalikes(self) -> Lookalikes:
        self._lookalikes = self._lookalikes or Lookalikes(self.record)
        return self._lookalikes

    # ---- From the session, on any thread ----

    def direct(self, directive: Directive) -> None:
        """Sets the flags at once, in case the loop is blocked. The rest runs on the loop."""
        verb = directive.verb
        if verb == "steer":
            self.steered = True
            return
        if verb in ("hold", "release"):
            self._held = verb == "hold"
            self.releases += verb == "release"
        self._draining |= verb == "drain"
        self._moving |= verb == "move"
        self.cancelling |= verb == "cancel"
        self.fenced |= verb == "fence"
        if self.fenced:
            self._raise_fence()
        ending = self.stopping or self.cancelling or self.cancelled
        self.shut = ending or self._held or self._draining or self._moving
        self.env.bridge.call(self._react, directive)

    # ---- On the agent's loop ----

    def changed(self, call: Call) -> None:
        """Takes the new record of one of its calls."""
        self._seen_seq = call.changed
        if self.root is None or (call.kind == TIMER and call.id in self.timers.dropped):
            return
        self.record.keep(call)
        if call.kind == EFFECT:
            self.lookalikes.note(call)
        if not (self.stopping or call.spec.detached):
            self.delivery.changed(call)
            if self.activity.watchers:
                self.activity.wake_watchers(call.id)

    def _react(self, directive: Directive) -> None:
        if directive.verb == "fence":
            self.channel.close()
        elif directive.verb == "resume":
            self.channel.resume()
        if self.root is None and not self.effects:
            return
        self.scope.tell_effects()
        if directive.verb == "fence":
            for run in self.effects:
                run.park()
            self.scope.unwind()
            if directive.cancelled:
                self.scope.cut_effects()
        elif not self.stopping:
            if directive.cancelled:
                self._cancel_in_order(**directive.cancelled)
            self.activity.wake_watchers(GATE)
            self.delivery.reconsider()

    def _cancel_in_order(self, seq: int, time: float) -> None:
        self.delivery.cancel(seq, time, self._cancel_agent, self.scope.cancel_calls)

    def _cancel_agent(self) -> None:
        self._hold_for_cleanup()
        self.scope.cancel_agent()

    def _hold_for_cleanup(self) -> None:
        """Other code that has not come past a cancelled turn's effects cannot undo them."""
        replay = self.delivery.replay
        if (
            replay
            and self.cancelling
            and self.is_other_code
            and (missed := replay.missed_effects())
        ):
            reason = divergence.cannot_clean_up(missed, self.record)
            self._stop(reason, misfit=True)

    async def run(self, turn: object, before: Attempt | None) -> None:
        """Calls the agent, cleans up, and reports the end. `before` is the previous attempt."""
        if before and before.task:
            # Fenced code may overlap this attempt, but only once it has had its time to unwind.
            await asyncio.wait([before.task], timeout=max(0, before.deadline - self.env.now()))
        del before
        died = not self.stopping and await self._call_agent(turn)
        if self.cancelling and not (self.cancelled or died):
            self._hold_for_cleanup()
        if self.activity.calls and not (self.stopping or died):
            self.cancelled = self.shut = True  # As `asyncio.run` does with the tasks that are left.
        if self._scope or self.cancelled:
            await self.scope.finish_cleanup()
        self._raise_fence()
        if self.activity.calls or self.effects or self.threads:
            self.scope.unwind()
            await self.scope.settle()
        if not self.fenced:
            self._charge_time()
            number = self.spec.attempt
            if died:
                self.channel.tell(c.Suspend(number, "died"))
            elif self._misfit:
                self.channel.drop_marks()
                self.channel.tell(c.Misfit(number, self.env.app_version or "", self._misfit))
            else:
                self.channel.tell(c.End(number, self._outcome()))

    def release(self) -> None:
        """Undoes the attempt's cycles, so that a turn's memory goes without a collection."""
        self._raise_fence()
        root, self.root = self.root, None
        if root and not (
            self.activity.calls or self.activity.tasks or self.effects or self.delivery.has_timers
        ):
            root.release()
            self.delivery.release()
            self._scope = None
            del self.delivery, self.activity

    async def _call_agent(self, turn: object) -> bool:
        """Runs the agent, and returns whether someone other than Tenure cancelled its task."""
        spec, root = self.spec, self.root
        assert root and self.task
        root.task, self.in_agent = self.task, True
        current.set(root)
        self.emitter.begin()
        self.delivery.enter(root)
        if self.on_trial and not self.delivery.replay:
            self.adopt()
        if spec.cancelled:
            self._cancel_in_order(**spec.cancelled)
        try:
            agent = self.env.agents[spec.agent]
            if spec.client:
                self.write_client_state()
            with self.env.observe("turn", spec.agent, spec):
                output = await self.invoke(agent, (turn,), self.threads)
            self.in_agent = False
            if self.on_trial:
                self.delivery.replaying().check_end(None, None)
            if not self.stopping:
                self._ending = _success(spec, agent, output)
        except BaseException as error:
            self.in_agent = False
            if isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise
            if isinstance(error, asyncio.CancelledError) and self.task.cancelling():
                return not (self.stopping or self.cancelled)
            if not (self.stopping or self.cancelled):
                self._ending = self._failure(error)
                if self.on_trial:
                    self.delivery.replaying().check_end(None, error)
        finally:
            current.set(None)
        return False

    def _failure(self, error: BaseException) -> TurnEnded:
        return TurnEnded(
            outcome="failed",
            error=exceptions.describe(error),
            traceback=exceptions.trace(error),
            causes=causes_of(error, self.timers.fired_in),
        )

    def _outcome(self) -> TurnEnded:
        ending = self._ending or TurnEnded(outcome="cancelled")
        if ending.outcome == "succeeded":
            self.channel.drop_marks()
            try:
                if self.root and (self._scope or self._lookalikes):
                    self.delivery.apply_rest(self.root)
                if self.state and (edits := self.state.conclude(self.spec.turn)):
                    ending.state = edits
            except (InvalidArgument, Conflict) as refusal:
                ending = self._failure(refusal)
        if self._scope and self._scope.refused:
            ending.refused = list(self._scope.refused)
        if (self._scope and self._scope.incomplete) or self._missed_cleanup(ending.outcome):
            ending.cleanup = "incomplete"
        return ending

    def _missed_cleanup(self, outcome: str) -> bool:
        """Whether a replay that was started for a cancel has not got to where the first run was."""
        if not self.spec.cancelled:
            return False
        outer = filter(None, map(self.record.calls.get, filter(None, self.record.children)))
        not_entered = any(call.kind == EFFECT and not call.finished for call in outer)
        return outcome == "failed" or not_entered or bool(self.delivery.replaying().binding)

    def _raise_fence(self) -> None:
        if not self.stopping:
            self.deadline = self.env.now() + self.env.cancel_timeout
            self.stopping = self.shut = True

    # ---- For recorded calls ----

    def frame(self) -> Frame:
        """The frame that the calling code is in."""
        if self.root is None:
            if self._ending:
                raise Conflict("This turn has ended.", "Await every call before the agent returns.")
            raise asyncio.CancelledError
        frame = current.get()
        return frame if frame and frame.attempt is self else self.root

    async def check_open(self, call: BaseCall) -> None:
        """Cancels a call if the attempt is stopping, or is cancelled and this is no clean-up."""
        if self.stopping:
            await self.halt()
        if self.cancelled and not call.in_cleanup:
            self.scope.refuse(call)
            await asyncio.sleep(0)
            raise asyncio.CancelledError

    async def gate(self, call: BaseCall) -> None:
        """Returns once a call may start, or has finished meanwhile."""
        while self.shut and not call.finished:
            await self.check_open(call)
            if self.lets_through(call):
                return
            if self._draining and not self.cancelling:
                self.scope.refuse(call)
                self.give_up(CLOSED_REASON)
            with self.activity.watching(GATE, call):
                await call.wait()

    async def wait_for_release(self, call: BaseCall, after: int) -> None:
        """Waits until the session has been resumed more than `after` times."""
        while self.releases == after and not call.finished:
            await self.check_open(call)
            with self.activity.watching(GATE, call):
                await call.wait()

    def lets_through(self, call: BaseCall) -> bool:
        """Whether the gate is open to a call, as it is to some even while it is `shut`."""
        if self.cancelling and call.kind == STEP and call.target in self.record.children:
            return True  # It is replayed, since it may have clean-up of its own.
        if self.is_ending:
            return call.in_cleanup
        return not (self._held or self._stops_to_move(call))

    @property
    def is_ending(self) -> bool:
        """A cancel or a close is committed, so no pause holds clean-up back."""
        return self.cancelling or self._draining

    def _stops_to_move(self, call: BaseCall) -> bool:
        """A call that has begun is seen through, and a replay first gets one new result."""
        has_got_on = not self.spec.resumed or self._seen_seq > self.spec.attempt
        has_begun = call.parent.call or call.target in self.record.children
        return self._moving and has_got_on and not has_begun

    async def ask(self, command: c.AttemptCommand) -> Any:
        """Sends a command, and returns the session's reply. It halts an attempt that is fenced."""
        reply = await self.channel.ask(command)
        if reply is None and type(command) in (c.Begin, c.Doubt):
            await self.disowned()
        if self.stopping:
            await self.halt()
        return reply

    async def still_owned(self) -> bool:
        """Whether the session is still this host's. If the lease has lapsed, it asks the store."""
        if self.lease is None or self.env.host.lease_holds(self.lease):
            return True
        lease = await self.channel.request(CheckLease(self.lease))
        self.lease = self.lease if lease is None else lease
        return lease is not None

    async def disowned(self) -> NoReturn:
        """Halts an attempt that has learnt from a reply that it is fenced."""
        self.fenced |= not self.stopping
        await self.halt()

    async def halt(self) -> NoReturn:
        """Cancels the calling task of a stopping attempt. It yields, so no retry loop spins."""
        self._raise_fence()
        if self.root:
            self.scope.unwind()
        await asyncio.sleep(0)
        raise asyncio.CancelledError

    def track(self, task: Task, on_done: Callable[[], object]) -> None:
        self.activity.track(task, on_done)

    def fail(self, error: str) -> None:
        if not self.cancelled:
            self._hold_for_cleanup()
        self._stop(error, misfit=self.on_trial and not self.cancelling)

    def _stop(self, error: str, *, misfit: bool) -> None:
        if not self.stopping:
            self._ending = TurnEnded(outcome="failed", error=error)
            self._misfit = error if misfit else None
            self.scope.incomplete |= self.cancelling
            for run in self.effects if self._misfit else ():
                run.park()
            self._raise_fence()
            if asyncio.current_task() is self.task:  # Its own cancel could outlast the agent.
                self.env.hooks.soon(self.scope.unwind)
            else:
                self.scope.unwind()

    def give_up(self, reason: str) -> None:
        """Has the turn cancelled, as an interrupt does."""
        self.channel.tell(c.Cancel(self.spec.attempt, reason))

    def suspend(self) -> None:
        self._charge_time()
        at_gate: Any = "paused" if self._held or not self._moving else "moved"
        reason: Any = at_gate if GATE in (self.activity.watchers or ()) else "waiting"
        effects = [run.call for run in self.effects]
        limits = sorted({*self.activity.queued.values()})
        self.channel.tell(c.Suspend(self.spec.attempt, reason, self._seen_seq, effects, limits))
        self.channel.suspended = True

    def _charge_time(self) -> None:
        if self.spec.metered:
            charge = self.activity.time_charge()
            charge.used = True
            self.channel.tell(c.Begin(self.spec.attempt, charge))

    # ---- State ----

    def open_state(self) -> TurnState:
        if self.state is None:
            from tenure.turn.state import TurnState  # An agent that keeps none starts sooner.

            with _opening_state:  # A sync step's thread may be here at the same time.
                if self.state is None:
                    self.state = TurnState(self.spec.data, partial(_writer, self.channel))
        return self.state

    def write_client_state(self) -> None:
        """Sets the keys of the state that a front end sent with the input."""
        if written := (self.spec.client or {}).get("state"):
            self.open_state().mapping.update(written)

    def apply_edits(self, frame: Frame, call: Call) -> None:
        pending = frame.ids.writers.pop(call.id, None) if frame.ids else None
        into = frame if frame.call else None
        self.open_state().apply(call.outcome.state or [], pending=pending, into=into)


def _success(spec: AttemptSpec, agent: Agent, output: object) -> TurnEnded:
    """The end of a turn that returned. A caller gets JSON, and a parent the typed value."""
    if not spec.has_parent:
        return TurnEnded(outcome="succeeded", output=to_data(output, "The agent's output", "rich"))
    outcome = returns_of(agent).outcome(output, "The agent's output")
    return TurnEnded(outcome="succeeded", output=outcome.pop("value"), output_as=outcome)


def _writer(channel: AttemptChannel) -> Frame | None:
    """The run of a step or an effect that the calling code is in, if it is of this attempt."""
    frame = current.get()
    return frame if frame and frame.call and frame.attempt.channel is channel else None
