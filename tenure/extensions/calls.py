"""One call, in its two parts: `prepare` fixes and pins what is to run, and `perform` runs it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tenure import logs
from tenure.actors.system import System
from tenure.extensions.author import Access
from tenure.extensions.branch import in_tree
from tenure.extensions.broker.admission import Broker
from tenure.extensions.broker.rules import Request
from tenure.extensions.files import write_json
from tenure.extensions.manifest import Kind
from tenure.extensions.outcomes import ToolFailed, report_of
from tenure.extensions.profile import Installed, Profile
from tenure.extensions.run import environments, runner
from tenure.extensions.run.environments import Environments
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import CallState, Ending
from tenure.extensions.run.process import Spawner
from tenure.extensions.run.slots import slot
from tenure.extensions.run.streams import Caller
from tenure.extensions.scope import Scope
from tenure.extensions.tools import Tool, find_tool, tool_of
from tenure.kernel.errors import Conflict, TenureError
from tenure.kernel.events import TOOL_FINISHED
from tenure.turn.calls.effects import Done
from tenure.values import checks


class ToolContext(NamedTuple):
    """What all the calls of one host share."""

    home: Path
    system: System
    profile: Profile
    broker: Broker
    spawner: Spawner
    environments: Environments


@dataclass(frozen=True)
class Plan:
    """A prepared call. It is recorded, so a replay runs the same release with the same input."""

    extension: Installed
    command: str | None
    kind: Kind
    request: Request
    consent: float | None
    timeout: float
    has_reconcile: bool
    pin: str


class Call:
    def __init__(self, shop: ToolContext, scope: Scope, caller: Caller) -> None:
        self._shop, self._scope, self._caller = shop, scope, caller

    async def prepare(self, name: str, arguments: Any) -> Plan:
        """Holds no budget and sends nothing."""
        profile, caller, began = self._shop.profile, self._caller, time.monotonic()
        if caller.is_gone:
            raise ToolFailed("The caller has gone, so nothing was started.", outcome="cancelled")
        while True:
            revision = profile.current()
            if caller.describes:
                tool = tool_of(profile, revision[name], None)
            else:
                tool = find_tool(profile, revision, name)
            if caller.binding not in (None, tool.extension.binding):
                raise Conflict(f"{tool.name} has just been updated.", "Look at it, and call again.")
            request = tool.request(caller.subject, tool.checked(arguments))
            checks.amounts(request.spend, "What it spends")
            timeout = caller.timeout or tool.command.timeout
            with self._alive(tool.name, timeout) as life:
                pin = self._pin(tool, life.id)
                # `gc` reads the revision and then the pins. So if the revision is still the same,
                # any `gc` that could take this release is bound to see the pin.
                if profile.current().number != revision.number:
                    pin.unlink()
                    continue
                try:
                    permit = await self._shop.broker.prepare(request, self._scope.audit)
                    await life.unless_stopped(self._environment(tool, request))
                except TenureError as error:
                    pin.unlink()
                    self._finish(life, Ending("not_done", error=error), None)
                    raise
            return Plan(
                tool.extension,
                tool.command_name,
                tool.kind,
                permit.prepared(request),
                permit.consent,
                max(timeout - (time.monotonic() - began), 0),
                tool.command.reconcile is not None,
                life.id,
            )

    def unpin(self, plan: Plan) -> None:
        (self._shop.profile.pins / plan.pin).unlink(missing_ok=True)

    async def perform(self, plan: Plan, action_id: str | None) -> Ending:
        shop = self._shop
        try:
            tool = tool_of(shop.profile, plan.extension, plan.command)
            slots = shop.broker.policy.current().limits.slots
            with nullcontext() if self._caller.has_slot else slot(shop.home, slots):
                return await self._run(tool, plan.request, plan.timeout, action_id)
        except TenureError as error:
            return Ending("not_done", error=error)

    async def reconcile(self, plan: Plan, action_id: str) -> Done | None:
        """What the command's own read finds. Finding nothing proves nothing: it may yet land."""
        tool = tool_of(self._shop.profile, plan.extension, plan.command)
        subject = plan.request.caller if self._caller.is_gone else self._caller.subject
        as_reconcile = {"command": tool.name, "operation": "reconcile", "caller": subject}
        found = await self._help(
            tool, str(tool.command.reconcile), plan.request, action_id, as_reconcile
        )
        if isinstance(found, dict) and found.get("done") is True:
            return Done(found.get("result"))
        return None

    async def _help(
        self, tool: Tool, name: str, main: Request, action_id: str | None, changes: dict[str, Any]
    ) -> Any:
        """Run a read on another command's behalf, with as much of its input as the read takes."""
        helper = tool_of(self._shop.profile, tool.extension, name)
        takes = helper.parameters.get("properties", {})
        arguments = helper.checked({key: v for key, v in main.payload.items() if key in takes})
        request = helper.request(main.caller, arguments)
        target = main.target if request.resource == main.resource else None
        request = replace(request, consented_at=main.consented_at, consented_by=main.consented_by)
        request = replace(request, target=target, **changes)
        call = Call(self._shop, self._scope, Caller(request.caller))
        ending = await call._run(helper, request, helper.command.timeout, action_id, is_helper=True)
        if ending.error:
            raise ending.error
        return ending.value

    async def _run(
        self,
        tool: Tool,
        request: Request,
        timeout: float,
        action_id: str | None,
        *,
        is_helper: bool = False,
    ) -> Ending:
        shop, command = self._shop, tool.command
        with self._alive(tool.name, timeout) as life:

            async def admit(*, with_credential: bool, is_last: bool) -> Access | None:
                shop.profile.current()[tool.extension.name]  # Its removal ends access too.
                check = partial(
                    self._help, tool, command.precondition or "", request, action_id, {}
                )
                admission = await shop.broker.admit(
                    request,
                    self._scope.audit,
                    action_id=action_id,
                    with_credential=with_credential,
                    is_open=life.is_open,
                    precondition=check if is_last and command.precondition else None,
                )
                return admission.access

            job = Job(
                name=tool.command_name,
                command=command,
                arguments=request.payload,
                settings=tool.settings,
                release=shop.profile.folder(tool.extension.digest),
                environment=self._environment_folder(tool),
                action_id=action_id,
                stall=shop.broker.policy.current().limits.stall,
                life=life,
                caller=self._caller,
                ask_broker=admit,
            )
            try:
                await life.unless_stopped(self._environment(tool, request))
                ending = await runner.run(job, shop.spawner)
            except TenureError as error:
                ending = job.failure(error)
            except asyncio.CancelledError:
                life.cancel("its turn was stopped")
                self._finish(life, job.failure(life.stopping.result()), action_id, is_helper)
                raise
            self._finish(life, ending, action_id, is_helper)
        return ending

    async def _environment(self, tool: Tool, request: Request) -> None:
        folder, shop = self._environment_folder(tool), self._shop
        if folder is None or environments.is_ready(folder):
            return
        if request.operation == "describe" and not self._caller.may_build:
            raise Conflict(
                f"The environment of {tool.extension.name} is not built, and describe builds none.",
                "Run one of its commands first.",
            )
        build = Request(
            request.caller, tool.name, "build", reads_only=True, publisher=request.publisher
        )
        self._caller.progress("Preparing its environment", None)
        await shop.environments.prepare(
            folder,
            tool.manifest.environment,
            shop.profile.folder(tool.extension.digest),
            partial(shop.broker.admit, build, self._scope.audit),
        )

    def _environment_folder(self, tool: Tool) -> Path | None:
        profile = self._shop.profile
        release = profile.folder(tool.extension.digest)
        return environments.folder_for(profile.root, tool.manifest.environment, release)

    def _pin(self, tool: Tool, id: str) -> Path:
        turn, profile = self._scope.turn, self._shop.profile
        folders = profile.folder(tool.extension.digest), self._environment_folder(tool)
        uses = [folder.name for folder in folders if folder]
        pin = {
            "command": tool.name,
            "uses": uses,
            "tenant": turn.tenant,
            "session": turn.session_id,
        }
        write_json(path := profile.pins / id, pin)
        return path

    @contextmanager
    def _alive(self, command: str, timeout: float) -> Iterator[CallState]:
        life = CallState(command, timeout)
        with (
            life.cancelled_by(self._scope.interruption, "its turn was interrupted"),
            life.cancelled_by(self._caller.cancelled, "its caller gave up"),
            in_tree(self._shop.system, life, self._scope.turn.session_id),
        ):
            yield life

    def _finish(
        self, life: CallState, ending: Ending, action_id: str | None, is_helper: bool = False
    ) -> None:
        """It does not wait, so neither a cancel nor a sick store can cost a known result."""
        if ending.survivors:
            logs.warning("tool.survivors", command=life.command, pids=ending.survivors)
        facts = {
            "command": life.command,
            "outcome": ending.outcome,
            "action_id": action_id,
            "exit_code": ending.exit_code,
            "survivors": ending.survivors,
            "helper": is_helper,
        }
        self._scope.mention(
            TOOL_FINISHED, facts | (report_of(ending.error) if ending.error else {})
        )
