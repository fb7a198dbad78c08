"""Everything that one run of a command needs, and the command line that follows from it."""

import asyncio
import json
import os
import shutil
import sys
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tenure.extensions import author
from tenure.extensions.author import Access
from tenure.extensions.manifest import Command
from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.run.caller import ToolCaller
from tenure.extensions.run.lifecycle import CallState, Ending
from tenure.extensions.run.process import bare_environment
from tenure.extensions.sandbox.sandboxes import Sandbox
from tenure.kernel.errors import TenureError


class _Admit(Protocol):
    def __call__(self, *, with_credential: bool, is_last: bool) -> Awaitable[Access | None]: ...


@dataclass
class Job:
    """One run of a command: what it is given, and what is known of it so far."""

    name: str | None
    """The command, or None to ask the extension to describe itself."""
    command: Command
    arguments: dict[str, Any]
    settings: dict[str, Any]
    release: Path
    environment: Path | None
    action_id: str | None
    stall: float
    """How many seconds its control channel may be silent."""
    sandbox: Sandbox
    state: CallState
    caller: ToolCaller
    ask_broker: _Admit
    began: bool = False
    """Whether the child has been given what it needs to change anything."""
    secrets: set[str] = field(default_factory=set)
    reported: asyncio.Future[Ending] = field(default_factory=asyncio.Future)
    """The ending that the child itself reports, over its control channel."""

    def report(self, ending: Ending) -> None:
        self.state.enter("Finishing")
        self.reported.set_result(ending)

    async def admit(self, *, with_credential: bool, is_last: bool) -> Access | None:
        """Asks the broker. `is_last` if the command may act next, so its precondition must hold."""
        access = await self.ask_broker(with_credential=with_credential, is_last=is_last)
        if access and access.credential:
            self.hide(access.credential)
        return access

    def progress(self, message: str, fraction: object) -> None:
        """Passes progress on, without a fraction that is not from 0 to 1."""
        known = fraction if isinstance(fraction, int | float) and 0 <= fraction <= 1 else None
        self.caller.progress(message[:500], known)

    def hide(self, secret: str) -> None:
        """Has `redacted` mask this secret."""
        if secret:
            self.secrets |= {secret, json.dumps(secret)[1:-1]}

    def access_variables(self, access: Access | None) -> dict[str, str]:
        """The variables that give a program which has no control channel its resource."""
        variables = {"TENUREX_RESOURCE_URL": access.url} if access else {}
        if access and access.credential:
            variables[self.command.credential_env or "TENUREX_CREDENTIAL"] = access.credential
        return variables

    def failure(self, error: TenureError, *, reported: bool = False) -> Ending:
        """How the run ended, given this error, which the child itself may have `reported`.

        Even then, a command that has used a resource may have lost a reply, and so be cut off.
        """
        if not self.began:
            return Ending("not_done", error=error)
        return Ending("ended" if reported and not self.command.resource else "cut_off", error=error)

    def redacted(self, text: str) -> str:
        """The text without credentials, which a command may echo and the log must not get."""
        for secret in self.secrets:
            text = text.replace(secret, "[redacted]")
        return text

    def variables(self) -> dict[str, str]:
        """The child's environment variables."""
        variables = bare_environment()
        if self.environment:
            path = variables.get("PATH", os.defpath)
            variables["PATH"] = f"{self.environment / 'bin'}{os.pathsep}{path}"
        if self.action_id:
            variables["TENUREX_ACTION_ID"] = self.action_id
        if self.command.mode != "managed":
            variables["TENUREX_SETTINGS"] = json.dumps(self.settings)
        return variables

    def argv(self) -> list[str]:
        """The command line. Only words of `run`, not the caller's, become paths in the release."""
        program, *words = (
            str(self.release / word) if os.path.isfile(self.release / word) else word
            for word in self.command.run or ()
        )
        extra = self.arguments["args"] if self.command.mode == "passthrough" else []
        if program != "python":
            return [self._find(program), *words, *extra]
        if words and words[0].endswith(".py"):
            words.insert(0, author.__file__)
        if self.environment:
            return [str(self.environment / "bin" / "python"), "-I", *words, *extra]
        return [sys.executable, "-I", "-S", *words, *extra]  # -S: none of the host's packages

    def _find(self, program: str) -> str:
        if found := shutil.which(program, path=self.variables().get("PATH")):
            return found
        raise ToolFailed(
            f"{self.state.command} could not start: {program} is missing or not executable.",
            "Install it, or correct its name: `run` in the manifest, or the command of add-mcp.",
            "execution_failed",
        )
