"""Makes a tool call from the shell, with the user's terminal, signals and pipes."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import sys
import termios
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from tenure.api.runtime import Runtime
from tenure.api.service import Caller
from tenure.cli.options import user_name
from tenure.cli.output import echo, plain
from tenure.extensions.broker.policy import read_policy
from tenure.extensions.callers.client import CallReport, ToolClient
from tenure.host.attach import attach_for_tool_call
from tenure.kernel.events import LOCAL

SHELL_SESSION = "shell"

_T = TypeVar("_T")


def host_for_calls(home: Path) -> AbstractAsyncContextManager[Runtime]:
    return attach_for_tool_call(home, Caller(name=user_name()))


class TerminalClient(ToolClient):
    """A tool call that uses this process's streams, and asks its questions at the terminal."""

    def __init__(self, *, session_id: str | None = None, stdout: int = 1, **options: Any) -> None:
        self._is_tty = os.isatty(0) and os.isatty(2)
        self._progress_shown = False
        super().__init__(
            subject=LOCAL,
            session_id=session_id or SHELL_SESSION,
            one_session=session_id is not None,
            streams=(0, stdout, 2),
            cwd=os.getcwd(),
            can_wait_for_consent=self._is_tty,
            **options,
        )

    async def run(self, runtime: Runtime, home: Path, **content: Any) -> CallReport:
        """Makes the call. Ctrl-C cancels it, and is then ignored until it has been cleaned up."""
        loop, signals = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        for number in signals:
            loop.add_signal_handler(number, self.cancel)
        try:
            with _terminal_restored():
                report = await self.call(runtime, home, read_policy(home).limits.slots, **content)
        finally:
            for number in signals:
                loop.remove_signal_handler(number)
            self._clear_progress()
        for warning in report.warnings:
            echo(f"tenure: {warning}", err=True)
        return report

    async def ask(self, question: str) -> str | None:
        if not self._is_tty:
            return None
        self._clear_progress()
        click.echo(f"{plain(question)} ", err=True, nl=False)
        loop, typed = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(0, typed.set)
        try:
            await typed.wait()
        finally:
            loop.remove_reader(0)
        line = os.read(0, 1 << 16).decode(errors="replace")
        return line.removesuffix("\n") if line else None

    async def consent(self, name: str, preview: Any) -> bool:
        shown = json.dumps(preview, indent=2, ensure_ascii=False)
        answer = await self.ask(f"{shown}\nRun {name} with this? [y/N]")
        return (answer or "").strip().lower() in ("y", "yes")

    async def progress(self, message: str, fraction: float | None) -> None:
        if self._is_tty:
            percent = "" if fraction is None else f"{fraction:4.0%} "
            line = plain(f"{percent}{message}").replace("\n", " ")
            width = os.get_terminal_size(2).columns or 80
            click.echo(f"\r\x1b[K{line[: width - 1]}", err=True, nl=False)
            self._progress_shown = True

    def _clear_progress(self) -> None:
        if self._progress_shown:
            click.echo("\r\x1b[K", err=True, nl=False)
            self._progress_shown = False


def call_once(
    home: Path, content: dict[str, Any], use: Callable[[CallReport], _T], **options: Any
) -> _T:
    """Makes one call. `use` gets the report at once, as this process may stay on as a host."""

    async def call() -> _T:
        async with host_for_calls(home) as runtime:
            return use(await TerminalClient(**options).run(runtime, home, **content))

    return asyncio.run(call())


@contextmanager
def _terminal_restored() -> Iterator[None]:
    """Restores the terminal's modes afterwards, in case a program was killed in raw mode."""
    saved = termios.tcgetattr(0) if sys.stdin.isatty() else None
    try:
        yield
    finally:
        with suppress(termios.error):
            if saved and termios.tcgetattr(0) != saved:
                termios.tcsetattr(0, termios.TCSANOW, saved)
