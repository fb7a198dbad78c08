"""What the framework integrations share: a turn seen as model calls, tool calls and messages."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import partial

from tenure import logs
from tenure.integrations import installed, outages, tokens
from tenure.integrations.changes.tracker import Tracker, _TrackedCall
from tenure.integrations.content import Content, as_text, content_of
from tenure.integrations.context import setting
from tenure.integrations.failures import ServerError
from tenure.integrations.history import CUT, History
from tenure.integrations.message_edits import without_oldest
from tenure.integrations.models import Work, call_model
from tenure.integrations.notes import MessageLog
from tenure.integrations.options import Hints, Options
from tenure.integrations.realignment import Realignment
from tenure.integrations.stops import StateKeeper, left_by_stops, with_plain_results
from tenure.integrations.summaries import summary_of
from tenure.integrations.transcript import NOTE, Dialect, edit_notice
from tenure.kernel.errors import Conflict, TenureError
from tenure.kernel.events import Amounts, Json, Payload
from tenure.kernel.identity import call_family, digest
from tenure.kernel.model import STEERING, STEP
from tenure.kernel.results import USER, Decision, PastTurn
from tenure.turn.calls import detached, effects, questions, waits
from tenure.turn.environment import annotate_span
from tenure.turn.replay.identity import CallKey
from tenure.turn.turn import Turn
from tenure.values import answers
from tenure.values.data import identity_of

_GAP = "\n\n"
_NOT_RUN_AGAIN = "This call was not run again. An earlier one just like it ended with this error:"

_current: ContextVar[Conversation | None] = ContextVar("tenure_conversation", default=None)


def current_turn() -> Turn:
    """The turn that a framework's tool, hook or node is running in."""
    if conversation := _current.get():
        return conversation.turn
    raise Conflict("No turn is running here.", "Call this in an agent made with durable().")


def recording() -> Conversation | None:
    """The conversation to record in. Inside a tool, it is one that is nested in the tool's call."""
    return _current.get()


def current_conversation() -> Conversation:
    """Like `recording`, for code that has no meaning outside a turn."""
    if conversation := _current.get():
        return conversation
    raise Conflict(
        "This is a durable turn's copy of an agent, and no turn is running here.",
        "Run your own agent, not one that a hook or a tool was given.",
    )


class Conversation:
    """One turn's model calls, tool calls and messages. A sub-agent's keeps and streams none."""

    def __init__(
        self, turn: Turn, options: Options, run: str, history: History, unsaved: list[PastTurn]
    ) -> None:
        self.turn, self._options, self._history = turn, options, history
        self._run = run
        """Tells this run of an agent from others in the same turn, such as a fallback's."""
        self.realignment = Realignment(turn)
        calls = (call for call in turn._attempt.record.calls.values() if not call.spec.detached)
        self.is_format_1 = any(call.kind == STEP and call.task is None for call in calls)
        """Whether this turn has calls in stored format 1, which a new effect must not precede."""
        if self.is_format_1:  # It trusted hints, and so recorded such calls as steps.
            self._options = replace(options, trust_hints=True)
        self.unsaved = with_plain_results(unsaved)
        """The turns since the last one that succeeded."""
        self.past = history.messages
        """The messages of earlier turns. Later turns share them, so they must not be changed."""
        self.prompt = content_of(turn._contents)
        self.seals = history.seals
        """They load `past` as the framework's own messages, which a hook may change."""
        self._transcript = MessageLog(turn._attempt, run, history)
        self._tracker, self._keeper = Tracker(turn), StateKeeper(turn, unsaved)
        self._left_by_stops = left_by_stops(unsaved)
        self._server_errors: dict[str, str] = {}
        self._notices: list[str] = []
        self._prefix = ""
        self._spoke = self._needs_gap = False

    @classmethod
    async def open(cls, turn: Turn, options: Options, dialect: Dialect) -> Conversation:
        turn.keep_text()
        run = detached.next_series(turn._attempt, NOTE)
        history, unsaved = await History.read(turn, dialect, options)
        self = cls(turn, options, run, history, unsaved)
        limit = options.max_history_tokens
        if limit is not None and self._history.tokens > limit:
            # A summary costs a model call, so it makes room for several turns.
            await self._cut(limit // 2 if options.summarize else limit)
            self.past = self._history.messages
            self._transcript = MessageLog(turn._attempt, run, history)
        for content in turn._contents:
            self._transcript.on_input(content)
        return self

    @property
    def is_nested(self) -> bool:
        return bool(self._prefix)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with setting(_current, self), self._tracker.entered():
            yield
            self._transcript.finish()
        self._history.pass_on_seals()

    @contextmanager
    def nested(self, label: str) -> Iterator[Conversation]:
        """Enters a copy for the code inside a call. Its keys begin with `label`."""
        inner = copy(self)
        inner.past, inner._notices, inner._spoke = [], [], False
        inner._prefix = f"{self._prefix}{label}/"
        with setting(_current, inner):
            yield inner

    def track(self, **roots: object) -> None:
        """From now on, what a call changes in these objects is recorded with it."""
        self._tracker.track(roots)

    async def track_given(self, name: str, data: object) -> None:
        """Tracks the turn's own `deps` or run context, which go on from where a Stop left them."""
        self._tracker.track({name: data}, is_given=True)

        async def go_on() -> None:
            if self._tracker.given and not self._tracker.given.resume_from(self._left_by_stops):
                logs.warning("changes.not_carried_over", session=self.turn.session_id)

        if self._left_by_stops:
            await self.call("changes of the stopped turn", go_on, key=[name])

    # ---- Messages ----

    async def note(self, messages: Callable[[], list[Json]]) -> None:
        """Saves the conversation as it now stands. Do so before and after each model call."""

        async def changes() -> Json:
            return self._transcript.note(messages())

        if self.is_nested:
            return
        if self.is_format_1:  # Its notes have places in the order of results.
            self._transcript.apply(await self.turn.step(NOTE, changes))
        else:
            self._transcript.write(messages)

    async def steering_content(self, key: Json = None) -> Content:
        """What the model is told before its next call: of edited approvals, and from users.

        A read with a `key` for its place in the run is recorded only if steering has come.
        """
        contents = [] if self.is_nested else await self._steering(key)
        for content in contents:
            self._transcript.on_input(content)
        notices, self._notices = self._notices, []
        return content_of([*notices, *contents], strict=False)

    async def _steering(self, key: Json) -> list[Json]:
        attempt = self.turn._attempt

        def is_on_record(key: Json) -> bool:
            family = call_family(attempt.frame().id, STEERING, STEERING, key)
            return f"{family}.0" in attempt.record.calls

        if key is None or (attempt.record.children and is_on_record(None)):
            reads = await self.realignment.in_its_place(STEERING, STEERING, self.turn.steering)
            return [content for read in reads for content in read]
        if self.realignment.is_on and self.realignment.next_call():  # The keys may have shifted.
            contents: list[Json] = []
            while (call := self.realignment.next_call()) and call.kind == STEERING:
                contents += await waits.steering(attempt, call.spec.key)
            return contents
        # Steering may come while a read waits at the gate. None is for a request that is past.
        is_due = (attempt.steered or attempt.shut) and not self.realignment.next_call()
        key = [self._run, key]
        if is_due or (attempt.record.children and is_on_record(key)):
            return await waits.steering(attempt, key)
        return []

    @property
    def is_cut(self) -> bool:
        """Whether older turns have been left out since `past` was read."""
        return not self.is_nested and self._history.messages is not self.past

    def fit(self, messages: list[Json]) -> list[Json]:
        """The messages of a request, less the turns that were cut since `past` was read."""
        if not self.is_cut:
            return messages
        kept, preface = self._history.messages, self._history.preface
        left_out = max(0, len(self.past) - len(kept) + len(preface))
        return [*preface, *without_oldest(self.past, messages, left_out)]

    async def _cut(self, tokens_to_keep: int) -> None:
        """Leaves out the oldest turns, if there are any."""
        history = self._history
        if not (turns := history.oldest(tokens_to_keep)):
            return

        async def cut() -> Json:
            summary, summarize = None, self._options.summarize
            if summarize or history.summary:
                left_out = history.left_out_with(turns, self.past, self._transcript.latest())
                with self.nested(CUT):
                    summary = await summary_of(left_out, history.dialect, summarize)
            return {"from": turns[-1].number + 1, "summary": summary}

        history.apply(await call_model(self.turn, self._options, CUT, None, cut))

    # ---- Models ----

    async def model(
        self,
        ask: Work,
        is_outage: Callable[[Exception], bool],
        measure: Callable[[Json], tuple[bool, Amounts]],
        *,
        key: list[Json] | None = None,
        name: str = "model",
        watch: bool = True,
        hosted: Collection[str] = (),
    ) -> Json:
        """A model call. An outage is retried, and then pauses the session.

        `measure` says whether the answer has text, and what tokens it used. `hosted` names the
        provider's own tools that can change the world. Without `watch`, `ask` is the user's own
        code, which may change the tracked data, and is timed only from `outages.alive`.
        """

        async def traced() -> Json:
            annotate_span.get()({"gen_ai.operation.name": "chat"})
            answer = await ask()
            tokens.trace(measure(answer)[1])
            return answer

        async def asking() -> Json:
            self._needs_gap, self._transcript.is_off_the_record = self._spoke, True
            if tracked:
                return await self._tracker.run(tracked, traced)
            outages.alive()
            return await traced()

        slot = digest([self._prefix, name, key])
        acting = sorted(tool for tool in hosted if not self.is_repeatable(tool))
        call = partial(call_model, self.turn, self._options, name, key, asking, is_outage)
        while True:
            try:
                can_cut = not self.is_nested and self._history.has_turns
                tracked = None if watch else _TrackedCall(name, slot)
                with self._tracker.around(tracked) if tracked else nullcontext():
                    answer = await call(can_cut=can_cut, hosted=acting)
                    answer = tracked.result_of(answer) if tracked else answer
                break
            except outages.TooLong:
                await self._cut(self._history.tokens // 2)
        spoke, used = measure(answer)
        if not self.is_nested:
            self._transcript.on_record(answer)
            self._spoke |= spoke
        await tokens.spend(self.turn, used)
        return answer

    def say(self, text: str) -> None:
        """Streams a model's text. Each answer is a paragraph of its own."""
        outages.alive()
        if text and not self.is_nested:
            self.turn.emit(_GAP * self._needs_gap + text)
            self._needs_gap = False

    def reason(self, text: str) -> None:
        """Streams a model's reasoning."""
        call = self.turn._attempt.frame().call
        if text and not self.is_nested and call and call.spec.kind == STEP:
            self.turn.emit(text, reasoning=True)

    def say_whole(self, text: str) -> None:
        """Emits an answer that was held back. Call it outside any step."""
        if text and not self.is_nested:
            self.turn.emit(_GAP * self._spoke + text)
            self._spoke = True

    def _end_paragraph(self) -> None:
        """Emits a blank line after the model's text. Call it outside any step."""
        if self._spoke:
            self._spoke = False
            self.turn.emit(_GAP)

    # ---- Tools ----

    def is_repeatable(self, tool: str, hints: Hints | None = None) -> bool:
        return self._options.is_read_only(tool, hints) or self._options.is_idempotent(tool, hints)

    def is_for_user(self, question: str) -> bool:
        return self._options.audience(question) == USER

    async def ask(self, name: str, preview: Json, *, editable: bool = True) -> Decision:
        to = self._options.audience(name)
        self.realignment.find_approval(name, preview)
        return await self.turn.approve(name, preview=preview, editable=editable, to=to)

    async def question(
        self, name: str, asked: object, schema: Payload, misfit: str | None = None
    ) -> Json:
        """Asks for a value that fits the schema. `misfit` says why the last one would not do."""
        read, to = partial(answers.checked, schema=schema), self._options.audience(name)
        return await questions.ask(self.turn._attempt, asked, schema, read, None, to, name, misfit)

    async def approve(self, name: str, arguments: Json, *, editable: bool = True) -> Decision:
        """Asks whether a tool may run. The model is told if its arguments are edited.

        An end user cannot edit them, since they could then run the tool on anyone's account.
        """
        decision = await self.ask(name, arguments, editable=editable and not self.is_for_user(name))
        if decision and decision.arguments not in (None, arguments):
            self._notices.append(edit_notice(name, decision.arguments))
        return decision

    async def tool(
        self,
        name: str,
        id: str,
        arguments: Json,
        run: Work,
        *,
        read_only: bool = False,
        idempotent: bool = False,
        hints: Hints | None = None,
    ) -> Json:
        """A tool call: an effect, unless the tool is marked."""
        read_only = read_only or self._options.is_read_only(name, hints)
        idempotent = idempotent or self._options.is_idempotent(name, hints)
        self._end_paragraph()
        likeness = digest([name, identity_of(arguments)])
        if likeness in self._server_errors:
            raise ServerError(f"{_NOT_RUN_AGAIN} {self._server_errors[likeness]}")
        key = CallKey(self._prefix + id)
        try:
            result = await self._record(name, run, (arguments,), key, not read_only, idempotent)
        except ServerError as error:
            # It may have acted, so only a person could let it run again.
            if not (read_only or idempotent):
                self._server_errors[likeness] = str(error)
            raise
        if not self.is_nested:
            self._transcript.on_record(result)
        return result

    async def call(self, name: str, run: Work, *, key: list[Json], effect: bool = False) -> Json:
        """A recorded call of the user's code that is no tool, such as a node."""
        return await self._record(name, run, (), key, effect, False)

    async def _record(
        self,
        name: str,
        run: Work,
        args: tuple[Json, ...],
        key: Json,
        is_effect: bool,
        idempotent: bool,
    ) -> Json:
        slot = digest([self._prefix, name, key])

        async def running(*_: Json) -> Json:
            if isinstance(key, CallKey):
                tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
                annotate_span.get()(tool)
            try:
                with self.nested(slot[:8]):
                    result = await self._tracker.run(tracked, run)
            except Exception as error:
                self._keeper.add_to_error(error, tracked, self._unsent_note())
                raise
            result = self._keeper.with_note(result, self._unsent_note())
            is_alone = not tracked.is_concurrent
            return self._keeper.wrap_result(result, is_nested=self.is_nested, is_alone=is_alone)

        wanted = effects.Effect(name, running, args, key, idempotent, None, None, None)
        tracked = _TrackedCall(name, slot)
        async with nullcontext() if self.is_nested else self._keeper.around():
            with self._tracker.around(tracked):
                if is_effect:
                    making = effects.effect(self.turn._attempt, wanted._replace(resumable=True))
                else:
                    making = self.turn.step(name, running, *args, key=key)
                return tracked.result_of(self._keeper.result_of(await making))

    def _unsent_note(self) -> Payload | None:
        return None if self.is_nested else self._transcript.take_unsent()

    async def installed_tools(self, patterns: list[str]) -> list[Json]:
        """The extensions' commands that match. A replay offers the model the same ones."""

        async def listing() -> list[Json]:
            return installed.described(self.turn.tools(), patterns)

        return await self.turn.step("installed tools", listing)

    async def installed_tool(self, tool: Json, id: str, arguments: Json) -> Content:
        """Calls an extension's command, or a client's tool. An error becomes text for the model."""
        self._end_paragraph()
        command = tool.get("command")
        try:
            if command:
                key = CallKey(self._prefix + id)
                result = await self.turn.tool(command, arguments, key=key, whole=True)
            else:
                result = await self.turn.client_tool(tool["name"], arguments)
        except (TenureError, RuntimeError) as error:
            if command and not isinstance(error, TenureError):
                raise
            return f"It failed: {error}"
        return installed.result_content(result) if command else as_text(result)


def refusal(decision: Decision) -> str:
    """What the model is told of a denial."""
    reason = f" The reason given: {decision.reason}" if decision.reason else ""
    return f"This call was denied, and did not run.{reason}"
