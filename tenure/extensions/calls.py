"""One tool call in two phases: `prepare` fixes and pins what is to run, and `perform` runs it."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tenure import logs
from tenure.bridge import to_host_thread
from tenure.extensions.author import Access
from tenure.extensions.broker.admission import Broker
from tenure.extensions.broker.rules import Request
from tenure.extensions.files import write_json
from tenure.extensions.manifest import Kind
from tenure.extensions.outcomes import ToolFailed, report_of
from tenure.extensions.profile import ExtensionProfile, Installed
from tenure.extensions.run import environments, runner
from tenure.extensions.run.caller import ToolCaller
from tenure.extensions.run.environments import Environments
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import CallState, Ending
from tenure.extensions.run.process import Spawner
from tenure.extensions.run.slots import slot
from tenure.extensions.sandbox.hints import hint_for
from tenure.extensions.sandbox.permissions import Permissions, host_of
from tenure.extensions.sandbox.sandboxes import Sandbox
from tenure.extensions.scope import ToolScope
from tenure.extensions.servers import call as server_call
from tenure.extensions.servers import editors
from tenure.extensions.servers.pool import ServerPool
from tenure.extensions.supervised import in_tree
from tenure.extensions.tools import Tool, find_tool, tool_of
from tenure.kernel.errors import Conflict, PermissionDenied, TenureError
from tenure.kernel.events import ToolFinished
from tenure.supervision.tree import SupervisionTree
from tenure.turn.calls.effects import Done
from tenure.values import checks


class ToolContext(NamedTuple):
    """What all the calls of one host share."""

    home: Path
    tree: SupervisionTree
    profile: ExtensionProfile
    broker: Broker
    spawner: Spawner
    environments: Environments
    servers: ServerPool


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
    is_mcp: bool = False


class ToolCall:
    """Prepares, runs and reconciles one command for one caller, inside a turn."""

    def __init__(self, context: ToolContext, scope: ToolScope, caller: ToolCaller) -> None:
        self._context, self._scope, self._caller = context, scope, caller

    async def prepare(self, name: str, arguments: Any) -> Plan:
        """Resolves the command, checks its input and pins its release. It spends nothing."""
        profile, caller, began = self._context.profile, self._caller, time.monotonic()
        if caller.is_gone:
            raise ToolFailed("The caller has gone, so nothing was started.", outcome="cancelled")
        while True:
            revision = profile.current()
            if caller.describes:
                tool = tool_of(profile, revision[name], None)
            else:
                self._check_owner(tool := find_tool(profile, revision, name))
            if caller.binding not in (None, tool.extension.binding):
                raise Conflict(f"{tool.name} has just been updated.", "Look at it, and call again.")
            request = tool.request(caller.subject, tool.checked(arguments))
            request = replace(request, is_setup=caller.describes and caller.may_build)
            checks.amounts(request.spend, "What it spends")
            timeout = caller.timeout or tool.command.timeout
            with self._supervised(tool.name, timeout) as state:
                pin = self._pin(tool, state.id)
                # `gc` reads the revision and then the pins. So if the revision is still the same,
                # any `gc` that could take this release is bound to see the pin.
                if profile.current().number != revision.number:
                    pin.unlink()
                    continue
                try:
                    permit = await self._context.broker.prepare(request, self._scope.audit)
                    await state.unless_stopped(self._ensure_environment(tool, request))
                except TenureError as error:
                    pin.unlink()
                    self._record_outcome(state, Ending("not_done", error=error), None)
                    raise
            return Plan(
                tool.extension,
                tool.command_name,
                tool.kind,
                permit.prepared(request),
                permit.consent,
                max(timeout - (time.monotonic() - began), 0),
                tool.command.reconcile is not None,
                state.id,
                tool.command.mode == "mcp",
            )

    def unpin(self, plan: Plan) -> None:
        (self._context.profile.pins / plan.pin).unlink(missing_ok=True)

    async def perform(self, plan: Plan, action_id: str | None) -> Ending:
        context = self._context
        try:
            tool = tool_of(context.profile, plan.extension, plan.command)
            slots = context.broker.policy.current().limits.slots
            with nullcontext() if self._caller.has_slot else slot(context.home, slots):
                return await self._run(tool, plan.request, plan.timeout, action_id)
        except TenureError as error:
            return Ending("not_done", error=error)

    async def reconcile(self, plan: Plan, action_id: str) -> Done | None:
        """Runs the command's `reconcile` read. None proves nothing: the action may yet land."""
        tool = tool_of(self._context.profile, plan.extension, plan.command)
        subject = plan.request.caller if self._caller.is_gone else self._caller.subject
        as_reconcile: dict[str, Any] = {
            "command": tool.name,
            "operation": "reconcile",
            "caller": subject,
        }
        as_reconcile |= {"terms": plan.request.terms, "is_new": plan.request.is_new}
        found = await self._run_helper(
            tool, str(tool.command.reconcile), plan.request, action_id, as_reconcile
        )
        if isinstance(found, dict) and found.get("done") is True:
            return Done(found.get("result"))
        return None

    async def _run_helper(
        self, tool: Tool, name: str, main: Request, action_id: str | None, changes: dict[str, Any]
    ) -> Any:
        """Runs a precondition or reconcile read, with the inputs of `main` that it takes."""
        helper = tool_of(self._context.profile, tool.extension, name)
        takes = helper.parameters.get("properties", {})
        arguments = helper.checked({key: v for key, v in main.payload.items() if key in takes})
        request = helper.request(main.caller, arguments)
        target = main.target if request.resource == main.resource else None
        request = replace(request, consented_at=main.consented_at, consented_by=main.consented_by)
        request = replace(request, target=target, **changes)
        call = ToolCall(self._context, self._scope, ToolCaller(request.caller))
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
        context, command = self._context, tool.command
        with self._supervised(tool.name, timeout) as state:
            try:
                await state.unless_stopped(context.broker.refresh())
                await to_host_thread(context.profile.check_files, tool.extension)
            except TenureError as error:
                self._record_outcome(
                    state, ending := Ending("not_done", error=error), action_id, is_helper
                )
                return ending

            async def admit(*, with_credential: bool, is_last: bool) -> Access | None:
                context.profile.current()[tool.extension.name]  # Its removal ends access too.
                check = partial(
                    self._run_helper, tool, command.precondition or "", request, action_id, {}
                )
                admission = await context.broker.admit(
                    request,
                    self._scope.audit,
                    action_id=action_id,
                    with_credential=with_credential,
                    is_open=state.is_open,
                    precondition=check if is_last and command.precondition else None,
                )
                return admission.access

            job = Job(
                name=tool.command_name,
                command=command,
                arguments=request.payload,
                settings=tool.settings,
                release=context.profile.folder(tool.extension.digest),
                environment=self._environment_folder(tool),
                action_id=action_id,
                stall=context.broker.policy.current().limits.stall,
                sandbox=self._sandbox(tool),
                state=state,
                caller=self._caller,
                ask_broker=admit,
            )
            try:
                await state.unless_stopped(self._ensure_environment(tool, request))
                ending = await self._run_job(job, tool)
            except TenureError as error:
                ending = job.failure(error)
            except asyncio.CancelledError:
                state.cancel("its turn was stopped")
                ending = job.failure(state.stopping.result())
                self._record_outcome(state, ending, action_id, is_helper)
                raise
            self._record_outcome(state, ending, action_id, is_helper)
        return ending

    async def _run_job(self, job: Job, tool: Tool) -> Ending:
        context, is_server = self._context, tool.command.mode == "mcp"
        on_server = partial(
            server_call.run, job, tool, self._scope, context.servers, context.broker
        )
        if is_server and tool.manifest.server.url:  # Nothing runs here, so it has no sandbox.
            return await on_server()
        await context.spawner.sandboxes.check(job.sandbox)
        ending = await (on_server() if is_server else runner.run(job, context.spawner))
        self._add_hint(ending.error, tool, job.sandbox)
        return ending

    def _check_owner(self, tool: Tool) -> None:
        turn = self._scope.turn
        if tool.manifest.server.editor_folder and not tool.is_for(
            editors.given_to(self._context.home, turn.tenant, turn.session_id)
        ):
            raise PermissionDenied(
                f"{tool.extension.name} is an editor's MCP server, for other sessions.",
                "To use that server here, add it with `tenure ext add-mcp`.",
            )

    def _sandbox(self, tool: Tool) -> Sandbox:
        """What the manifest asks for and has been granted, and the host of the tool's resource."""
        context, extension = self._context, tool.extension
        grant = context.broker.sandbox(extension.name, extension.publisher)
        asking = tool.manifest.sandbox
        if self._caller.may_build:  # The first run of `add-mcp` has what the owner has just typed.
            grant = grant.model_copy(update={"asked": asking})
        permissions = grant.given(asking)
        # A server has one sandbox for all of its commands.
        is_server = tool.command.mode == "mcp"
        commands = [tool.command, *(tool.manifest.commands.values() if is_server else ())]
        resources = context.broker.policy.current().resources
        if hosts := [
            host_of(resources[c.resource].url) for c in commands if c.resource in resources
        ]:
            permissions = permissions.plus(Permissions.model_construct(network=hosts))
        folders = context.profile.folder(extension.digest), self._environment_folder(tool)
        return Sandbox(
            extension.name,
            self._scope.turn.tenant,
            permissions,
            grant.is_off,
            tuple(filter(None, folders)),
            tool.manifest.server.editor_folder or self._caller.cwd or os.getcwd(),
            writes_cwd=any(each.kind != "read" for each in commands)
            or (is_server and tool.kind != "read"),
        )

    def _add_hint(self, error: TenureError | None, tool: Tool, sandbox: Sandbox) -> None:
        if not isinstance(error, ToolFailed):
            return
        if hint := hint_for(error.message, sandbox, self._context.spawner.sandboxes):
            grant = self._context.broker.sandbox(tool.extension.name, tool.extension.publisher)
            if waiting := grant.withheld(tool.manifest.sandbox):
                hint += f" Its manifest asks for {' '.join(waiting)}, which waits for `allow`."
            error.message += f"{'' if error.message.endswith('.') else '.'} {hint}"

    async def _ensure_environment(self, tool: Tool, request: Request) -> None:
        folder, context = self._environment_folder(tool), self._context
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
        build = replace(build, is_setup=request.is_setup)
        await to_host_thread(context.profile.check_files, tool.extension)
        self._caller.progress("Preparing its environment", None)
        await context.broker.admit(build, self._scope.audit)
        await context.environments.prepare(folder, tool.extension.digest)

    def _environment_folder(self, tool: Tool) -> Path | None:
        return environments.folder_for(self._context.profile, tool.extension.digest)

    def _pin(self, tool: Tool, id: str) -> Path:
        """Writes the file that keeps `tenure ext gc` from removing what the call uses."""
        turn, profile = self._scope.turn, self._context.profile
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
    def _supervised(self, command: str, timeout: float) -> Iterator[CallState]:
        state = CallState(command, timeout)
        with (
            state.cancelled_by(self._scope.interruption, "its turn was interrupted"),
            state.cancelled_by(self._caller.cancelled, "its caller gave up"),
            in_tree(self._context.tree, state, self._scope.turn.session_id),
        ):
            yield state

    def _record_outcome(
        self, state: CallState, ending: Ending, action_id: str | None, is_helper: bool = False
    ) -> None:
        """Records `tool.finished` with no wait, so no cancel or outage can lose a known result."""
        if ending.survivors:
            logs.warning("tool.survivors", command=state.command, pids=ending.survivors)
        facts = {
            "command": state.command,
            "outcome": ending.outcome,
            "action_id": action_id,
            "exit_code": ending.exit_code,
            "survivors": ending.survivors,
            "helper": is_helper,
        }
        self._scope.record_nowait(
            ToolFinished.TYPE, facts | (report_of(ending.error) if ending.error else {})
        )
