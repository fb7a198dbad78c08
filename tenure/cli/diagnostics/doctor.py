"""`tenure doctor`: checks a host's settings, plugins and dependencies."""

from __future__ import annotations

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import click

from tenure.cli.options import FILE, user_name, with_address
from tenure.cli.output import echo, json_option, print_json, print_table, wants_json
from tenure.host.assembly import as_toml
from tenure.host.attach import diagnose
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Payload


@click.command()
@with_address
@click.option("--print-plan", is_flag=True, help="Print only the plan, as a tenure.toml.")
@click.option("--smoke", is_flag=True, help="Run real work through the store, an agent and tools.")
@click.option(
    "--export",
    type=FILE,
    metavar="FILE",
    help="Write a bundle for a bug report. It holds no secrets and no users' text.",
)
@json_option
def doctor(print_plan: bool, smoke: bool, export: Path | None, **address: Any) -> None:
    """Check the settings, the plugins and all that a host depends on.

    It asks the running host, or else checks the home, which only --smoke writes to. The exit status
    is 1 if something is down or the policy is invalid, and 78 if a host could not start.
    """
    report, bundle = asyncio.run(
        diagnose(**address, user=user_name(), smoke=smoke, bundle=export is not None)
    )
    if export:
        _export(bundle, export)
    if wants_json():
        print_json(report["plan"] if print_plan else report)
    elif print_plan:
        echo(as_toml(report["plan"]))
    else:
        _print(report)
    failed = any(probe["status"] == "failed" for probe in report.get("smoke", ()))
    is_well = report["state"] == "Ready" and not report.get("policy_error")
    if failed or not (is_well or print_plan):
        sys.exit(1)


def _export(bundle: Payload, path: Path) -> None:
    try:
        path.write_text(json.dumps(bundle, indent=1) + "\n")
    except OSError as error:
        raise InvalidArgument(
            f"{path} cannot be written: {error.strerror}.", "Name another file."
        ) from None
    echo(f"The bundle is in {path}.", err=True)


def _print(report: Payload) -> None:
    store, recovery = report["store"], report["recovery"]
    running = f"for {report['uptime']:,.0f} s" if report["running"] else "(no host is running)"
    facts = {
        "State": f"{report['state']} {running}",
        "Version": report["version"],
        "Home": report["plan"]["settings"]["home"],
        "Ports": ", ".join(f"{port}: {name}" for port, name in report["plan"]["ports"].items()),
        "Plugins": ", ".join(
            "{distribution} {version} ({kind} {name})".format_map(p) for p in report["plugins"]
        ),
        "Sessions": _counts(store["sessions"]) if store["sessions"] else "not counted",
        "Waiting": _counts({"inputs": store["queued"], "decisions": store["pending"]}),
        "Resumed": _counts({"sessions": recovery["resumed"]}),
        "Recovered": _counts({"sessions": recovery["sessions"]} | recovery["classes"]),
        "Restarts": _counts(report["counters"]["restarts"]),
    }
    for name, fact in facts.items():
        echo(f"{name:<11}{fact or 'none'}")
    for agent, sessions in (store.get("missing_agents") or {}).items():
        advice = f"If it is renamed, set renamed_agents={agent}=NEW."
        echo(f"No host has agent {agent!r} (sessions: {sessions:,}). {advice}")
    for sentence in filter(None, [report.get("policy_error"), *report.get("unmatched_rules", ())]):
        echo(sentence)
    click.echo()
    print_table(("CAPABILITY", "STATUS", "REQUIRED", "CAUSE"), map(_row, report["capabilities"]))
    if probes := report.get("smoke"):
        click.echo()
        print_table(
            ("SMOKE", "STATUS", "TIME", "CAUSE"),
            ((p["name"], p["status"], f"{p['seconds']:.3f} s", p.get("cause", "")) for p in probes),
        )


def _row(capability: Payload) -> tuple[str, ...]:
    up, features = capability["up"], ", ".join(capability["features"])
    cause = "" if up else capability["cause"] + (f" (off: {features})" if features else "")
    required = "yes" if capability["required"] else "no"
    return capability["name"], "up" if up else "DOWN", required, cause


def _counts(counts: Payload) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
