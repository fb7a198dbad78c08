"""The entry point. A command's module is imported only when that command is used."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import click

from tenure.cli.output import echo
from tenure.kernel.errors import CannotStart, TenureError

EXIT_CANNOT_START = 78

_TALK = "steer", "withdraw", "interrupt", "pause", "resume", "retry", "close", "archive", "fork"

COMMANDS: dict[str, dict[str, str]] = {
    "Try": {"demo": "demo.command:demo"},
    "Run": {
        "run": "run.command:run",
        "serve": "hosting.serve:serve",
        "reload": "hosting.reload:reload",
        "acp": "hosting.acp:acp",
        "check": "hosting.check:check",
        "drain": "hosting.drain:drain",
    },
    "Talk": {
        "send": "sessions.control:send",
        "signal": "sessions.control:signal",
        "tail": "sessions.inspect:tail",
        **{name: f"sessions.control:{name}" for name in _TALK},
        "update": "sessions.conversation:update",
        "rewind": "sessions.conversation:rewind",
        "fail": "sessions.control:fail",
        "schedule": "sessions.schedules:schedule",
        "top-up": "sessions.control:top_up",
    },
    "Decide": {
        name: f"sessions.decisions:{name}"
        for name in ("pending", "approve", "deny", "answer", "resolve")
    },
    "Inspect": {
        "sessions": "sessions.listing:sessions",
        "show": "sessions.inspect:show",
        "history": "sessions.conversation:history",
        "tree": "diagnostics.tree:tree",
        "limits": "diagnostics.limits:limits",
        "top": "top.command:top",
        "console": "hosting.console:console",
        "kill": "diagnostics.tree:kill",
        "doctor": "diagnostics.doctor:doctor",
    },
    "Keep": {
        "migrate": "data.maintenance:migrate",
        "verify": "data.verify:verify",
        "rebuild": "data.verify:rebuild",
        "backup": "data.maintenance:backup",
        "export": "data.maintenance:export",
        "import": "data.maintenance:import_",
        "prune": "data.maintenance:prune",
        "delete": "data.maintenance:delete",
        "delete-tenant": "data.maintenance:delete_tenant",
        "projection": "data.projections:projection",
        "token": "hosting.tokens:token",
    },
    "Break": {"chaos": "diagnostics.chaos:chaos"},
    "Extend": {
        "ext": "extensions.group:ext",
        "x": "extensions.x:x",
        "mcp": "extensions.mcp:mcp",
        "login": "extensions.login:login",
        "logout": "extensions.login:logout",
        "audit": "extensions.audit:audit",
    },
}
"""By section of the help, each command's `module:name` under `tenure.cli`."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for section in COMMANDS.values() for name in section]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        for section in COMMANDS.values():
            if name in section:
                module, _, attribute = section[name].partition(":")
                command: click.Command = getattr(import_module(f"tenure.cli.{module}"), attribute)
                return command
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section, names in COMMANDS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(section):
                formatter.write_dl(
                    [(name, c.get_short_help_str(limit=66)) for name, c in commands.items() if c]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TenureError as error:
            echo(f"tenure: {error.code}: {error.message}", err=True)
            if error.suggestion:
                echo(error.suggestion, err=True)
            sys.exit(EXIT_CANNOT_START if isinstance(error, CannotStart) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tenure", prog_name="tenure")
def tenure() -> None:
    """Supervised, durable sessions for AI agents."""


def main() -> None:
    tenure(prog_name="tenure")
