"""`tenure x EXTENSION COMMAND`: run an installed command."""

from __future__ import annotations

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

from tenure.cli.extensions.options import budget_option, home_of
from tenure.cli.extensions.x_options import HIDDEN_HOME, command_for
from tenure.cli.options import home_option
from tenure.cli.output import echo, json_option, plain, print_json, wants_json
from tenure.extensions import require_extra
from tenure.extensions.outcomes import report_of
from tenure.extensions.profile import ExtensionProfile, Installed
from tenure.extensions.tools import Tool, tool_of
from tenure.kernel.errors import InvalidArgument, NotFound

if TYPE_CHECKING:
    from tenure.extensions.callers.client import CallReport

_EXIT = {
    "succeeded": 0,
    "command_failed": 1,
    "execution_failed": 70,
    "rejected": 77,
    "cancelled": 130,
}


class _ExtensionsGroup(click.Group):
    """A subcommand for each extension. Listing them reads the revision, and no manifest."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Finds `--home` first, wherever it stands, since it decides which commands exist."""
        words = [part for word in args for part in _split_home(word)]
        if "--home" in words[:-1]:
            ctx.meta["home"] = Path(words[words.index("--home") + 1])
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if "home" in ctx.meta and not ctx.params["home"] and not _is_tenures_home(ctx, args):
            del ctx.meta["home"]
        return super().resolve_command(ctx, args)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        profile = _profile(ctx)
        if ctx.resilient_parsing and name not in profile.current().extensions:
            return None
        return _CommandsGroup(profile, profile.current()[name])

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if installed := sorted(_profile(ctx).current().extensions.items()):
            with formatter.section("Extensions"):
                width = max(len(name) for name, _ in installed)
                for name, entry in installed:
                    formatter.write(f"  {name:{width}}  {_one_line(entry.description)}\n")

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        return [
            CompletionItem(name, help=_one_line(entry.description))
            for name, entry in _profile(ctx).current().extensions.items()
            if name.startswith(incomplete)
        ] + click.Command.shell_complete(self, ctx, incomplete)


class _CommandsGroup(click.Group):
    def __init__(self, profile: ExtensionProfile, extension: Installed) -> None:
        super().__init__(extension.name, help=plain(extension.description))
        self.params.append(HIDDEN_HOME)
        self._profile, self._extension = profile, extension

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._profile.manifest(self._extension.digest).commands)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        try:
            tool = tool_of(self._profile, self._extension, name)
        except NotFound:
            return None
        return command_for(tool, partial(_run, ctx))


@click.group(cls=_ExtensionsGroup, subcommand_metavar="EXTENSION COMMAND [OPTIONS]...")
@home_option
@click.option("--session", help="The session to record the call in.  [default: shell]")
@budget_option
@click.option("--timeout", type=click.FloatRange(0, 86_400, min_open=True), metavar="SECONDS")
@json_option
def x(**_: object) -> None:
    """Run a command of an installed extension."""


def _run(ctx: click.Context, tool: Tool, arguments: dict[str, Any]) -> None:
    from tenure.cli.extensions.terminal import call_once

    require_extra()
    if any("\udc80" <= c <= "\udcff" for c in json.dumps(arguments, ensure_ascii=False)):
        raise InvalidArgument("An argument is not UTF-8 text.", "Pass bytes on standard input.")
    options = ctx.parent.params if ctx.parent else {}

    status = call_once(
        home_of(ctx.meta.get("home")),
        {"tool": tool.name, "arguments": tool.checked(arguments)},
        partial(_show, tool),
        session_id=options["session"],
        budget=options["budget"],
        timeout=options["timeout"] or tool.command.timeout,
        binding=tool.extension.binding,
        stdout=2 if wants_json() else 1,
    )
    sys.exit(status)


def _show(tool: Tool, report: CallReport) -> int:
    try:
        return _print(tool, report)
    finally:
        # The rest of a pipeline may be using this process as its host, and waiting for EOF.
        with open(os.devnull, "r+") as nothing:
            for stream in (0, 1):
                os.dup2(nothing.fileno(), stream)


def _print(tool: Tool, report: CallReport) -> int:
    is_program = tool.command.mode == "passthrough"
    is_programs_own_failure = is_program and report.outcome == "command_failed"
    if wants_json():
        problem = report_of(report.error) if report.error else {}
        print_json({"outcome": report.outcome, "result": report.value} | problem)
    elif report.error and not is_programs_own_failure:
        code = f" ({report.error.code})" if report.outcome == "rejected" else ""
        echo(f"tenure: {report.outcome}{code}: {report.error.message}", err=True)
        if report.error.suggestion:
            echo(report.error.suggestion, err=True)
    elif isinstance(report.value, str):
        click.echo(plain(report.value) if sys.stdout.isatty() else report.value.encode())
    elif report.value is not None and not is_program:
        print_json(report.value)
    return (report.exit_code or 1) if is_programs_own_failure else _EXIT[report.outcome]


def _profile(ctx: click.Context) -> ExtensionProfile:
    return ExtensionProfile(home_of(ctx.meta.get("home")) / "extensions")


def _split_home(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--home=") else [word]


def _is_tenures_home(ctx: click.Context, args: list[str]) -> bool:
    """Whether a `--home` after the command's name is Tenure's, and not the command's own."""
    profile = _profile(ctx)
    if args[0] not in profile.current().extensions:
        return False
    try:
        tool = tool_of(profile, profile.current()[args[0]], args[1])
    except (NotFound, IndexError):
        return True
    fields = tool.parameters.get("properties", {})
    return tool.command.mode != "passthrough" and "home" not in fields


def _one_line(text: str) -> str:
    return plain(" ".join(text.split()))
