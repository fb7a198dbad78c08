"""Runs a job as one request to an MCP server, which is started if it is not running."""

import asyncio
import json
from collections.abc import Hashable
from contextvars import Context
from dataclasses import replace
from typing import Any

from tenure.extensions.broker.admission import Broker
from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import Ending, wait_for_any
from tenure.extensions.run.runner import IN_FLIGHT_SECONDS
from tenure.extensions.schemas import problem_with
from tenure.extensions.scope import ToolScope
from tenure.extensions.server_settings import header_parts
from tenure.extensions.servers import results
from tenure.extensions.servers.pool import ServerPool
from tenure.extensions.servers.running import Launch, RunningServer
from tenure.extensions.tools import Tool
from tenure.kernel.errors import InvalidArgument, TenureError

_SHORTEST_SECRET = 6
"""A shorter one is not masked, since that would garble ordinary words in results."""


async def run(job: Job, tool: Tool, scope: ToolScope, pool: ServerPool, broker: Broker) -> Ending:
    call = _ServerCall(job, tool, pool, broker)
    job.state.enter("Starting")
    try:
        ending = await call.send(scope)
        if call.met_ended_session:  # The server has refused the request unread.
            job.began = False
            ending = await call.send(scope)
    except TenureError as error:
        return job.failure(error)
    return ending


class _ServerCall:
    def __init__(self, job: Job, tool: Tool, pool: ServerPool, broker: Broker) -> None:
        self._job, self._tool, self._pool, self._broker = job, tool, pool, broker
        self._settings = tool.manifest.server
        self._lifetime = self._settings.lifetime if job.name else "call"
        self._token: str | None = None
        self._is_abandoned = self.met_ended_session = False

    async def send(self, scope: ToolScope) -> Ending:
        job, key = self._job, self._key(scope)
        launch = await job.state.unless_stopped(self._launch())
        is_warm, has_resource = self._pool.has(key), job.command.resource is not None
        admitting = job.admit(with_credential=has_resource, is_last=is_warm)
        launch.variables.update(job.access_variables(await job.state.unless_stopped(admitting)))
        server = self._pool.take(key, launch, self._tool, job, scope.turn.session_id)
        server.token, server.secrets = self._token, server.secrets | job.secrets
        job.secrets = server.secrets
        try:
            if not (is_warm and server.ready.done()):
                await self._wait_for_start(server)
            ending = await self._request(server)
        finally:
            server.release(abandoned=self._is_abandoned)
            if self._lifetime == "call":
                server.retire()
                await wait_for_any([server.ended])
        if server.ended.done() and (process := server.state.process):
            return replace(ending, exit_code=process.status, survivors=process.survivors)
        return ending

    def _key(self, scope: ToolScope) -> Hashable:
        """Calls with the same key share a server. One with another credential never does."""
        job = self._job
        owner = {
            "call": job.state.id,
            "session": (job.caller.subject, job.caller.session or scope.session_identity),
            "tenant": None,
        }[self._lifetime]
        place = None if self._settings.url else (job.sandbox.cwd, *(job.command.run or ()))
        return scope.turn.tenant, owner, self._tool.extension.name, job.command.resource, place

    async def _launch(self) -> Launch:
        job, settings, extension = self._job, self._settings, self._tool.extension
        variables = job.variables() | settings.env
        if self._lifetime != "call":
            variables.pop("TENUREX_ACTION_ID", None)
        for name, reference in settings.secrets.items():
            variables[name] = await self._secret(reference)
        headers, login = {}, None
        for name, value in settings.headers.items():
            text, secret = header_parts(value)
            headers[name] = text + (await self._secret(secret) if secret else "")
            if not (headers[name].isascii() and headers[name].isprintable()):
                raise InvalidArgument(
                    f"The header {name} of {extension.name} is not one line of ASCII.",
                    "Correct it, or the secret that it refers to.",
                )
        if settings.oauth:
            subject = job.caller.subject
            login, self._token = await self._broker.server_token(extension.name, settings, subject)
            job.hide(self._token)
        sandbox = None if settings.url else job.sandbox
        return Launch(
            extension.name, extension.binding, sandbox, settings.url, variables, headers, login
        )

    async def _secret(self, reference: str) -> str:
        if len(secret := await self._broker.secret(reference)) >= _SHORTEST_SECRET:
            self._job.hide(secret)
        return secret

    async def _wait_for_start(self, server: RunningServer) -> None:
        job, state = self._job, self._job.state
        await wait_for_any([server.ready, server.ended, state.stopping])
        if server.ready.done() and job.name:  # A server is slow to start, so ask again.
            await state.unless_stopped(job.admit(with_credential=False, is_last=True))
        if state.stopping.done():
            raise state.stopping.result()
        if not server.state.is_open():
            await wait_for_any([server.ended])
            raise server.error_for(job)

    async def _request(self, server: RunningServer) -> Ending:
        job, state, connection = self._job, self._job.state, server.ready.result()
        state.enter("Running")
        state.process, job.began = server.state.process, job.name is not None
        # Outside the turn's context, so that only this code cancels it.
        request = Context().run(asyncio.create_task, connection.call(job))
        try:
            await wait_for_any([request, server.ended, state.stopping])
            if not request.done() and (job.command.resource or server.launch.url) and job.action_id:
                time_left = state.deadline - asyncio.get_running_loop().time()
                await wait_for_any([request, server.ended], min(IN_FLIGHT_SECONDS, time_left))
        finally:
            state.enter("Finishing")
            self._is_abandoned = request.cancel()  # The client tells the server.
        if not self._is_abandoned and (ending := request.result()):
            self.met_ended_session = ending.certainty == "not_done" and connection.lost.done()
            if self.met_ended_session and not state.stopping.done():
                state.phase = "Starting"
            return self._judged(ending) if job.name and not ending.error else ending
        if not state.stopping.done():
            await wait_for_any([server.ended, state.stopping])
        return job.failure(
            server.error_for(job) if server.ended.done() else state.stopping.result()
        )

    def _judged(self, ending: Ending) -> Ending:
        job = self._job
        result: dict[str, Any] = _without_secrets(ending.value, job)
        result.pop("resultType", None)
        if result.pop("isError", False):
            said = results.texts_of(result) or [json.dumps(result.get("structuredContent"))]
            message = f"{job.state.command} failed: {' '.join(said)[:4000]}"
            return job.failure(ToolFailed(message), reported=True)
        structured, schema = result.get("structuredContent"), job.command.output
        if schema and (problem := problem_with(structured, schema, lenient=True)):
            message = f"{job.state.command} gave a wrong result: {problem}."
            return job.failure(ToolFailed(message, outcome="execution_failed"), reported=True)
        return Ending("ended", results.recorded(result))


def _without_secrets(value: Any, job: Job) -> Any:
    if not job.secrets:
        return value
    if isinstance(value, dict):
        return {job.redacted(key): _without_secrets(each, job) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_secrets(each, job) for each in value]
    return job.redacted(value) if isinstance(value, str) else value
