"""Formats events, questions and times for a terminal. Users' text is always escaped."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from tenure.cli.answers import choices
from tenure.cli.blockers import RUNS_AGAIN, answer_commands
from tenure.cli.output import plain
from tenure.kernel import events as e
from tenure.kernel.events import Event, Json
from tenure.kernel.results import Pending

STYLES = {
    "RUNNING": "green",
    "WAITING_APPROVAL": "yellow",
    "PAUSED": "yellow",
    "DRAINING": "yellow",
    "FAILED": "red",
    "COMPLETED": "dim",
    "running": "green",
    "restarting": "red",
    "stopping": "yellow",
    "stopped": "dim",
}
"""By a session's state or an actor's status."""

_BRIEF = 100
_TITLES = {
    "approval": "Approve {!r}?",
    "question": "The agent asks:",
    "confirmation": "Did effect {!r} take place?",
}


def print_lines(lines: Iterable[Text]) -> None:
    console = Console(soft_wrap=True)
    for line in lines:
        console.print(line)


def one_line(text: str) -> str:
    return plain(text).replace("\n", r"\n").replace("\t", r"\t")


def brief(value: Json, width: int = _BRIEF) -> str:
    return clip(json.dumps(value, ensure_ascii=False), width)


def clip(text: str, width: int = _BRIEF) -> str:
    return one_line(text if len(text) <= width else f"{text[: width - 1]}…")


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m {rest}s" if minutes else f"{rest}s"


def ago(moment: float) -> str:
    return f"{duration(time.time() - moment)} ago"


def unfinished_by_version(counts: Mapping[str, int]) -> str:
    """Says which versions of the app still have unfinished turns, the busiest first."""
    ranked = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    listed = ", ".join(f"{version or 'no version'} ({count})" for version, count in ranked)
    return one_line(f"Unfinished turns by version: {listed}")


def indented(text: str, depth: int, style: str = "") -> list[Text]:
    return [Text(line and " " * depth + line, style) for line in plain(text).rstrip().split("\n")]


def question_lines(item: Pending, flags: str | None = None) -> list[Text]:
    """Formats an open question. Its preview is never cut, since an answer covers all of it."""
    is_effect = item.kind == "confirmation"
    title = _TITLES[item.kind].format(item.name)
    details = f"  {item.id}, session {item.session_id!r}, asked {ago(item.requested_at)}"
    if item.expires_at is not None:
        details += f", expires in {duration(item.expires_at - time.time())}"
    lines = [Text.assemble((one_line(title), "bold yellow"), (one_line(details), "dim"))]
    if item.reason:
        lines += indented(item.reason, 2)
    if item.preview is not None:
        shown = json.dumps(item.preview, ensure_ascii=False)
        if not is_effect and isinstance(item.preview, str):
            shown = item.preview
        elif len(shown) > _BRIEF:
            shown = json.dumps(item.preview, ensure_ascii=False, indent=2)
        lines += indented(f"arguments  {shown}" if is_effect else shown, 2)
    if item.action_id:
        lines += indented(f"action id  {item.action_id}", 2)
    if flags is not None:
        if item.kind == "question":
            lines += indented(choices(item), 2, "dim")
        lines += [Text(plain(f"  $ {command}"), "cyan") for command in answer_commands(item, flags)]
    return lines


def event_lines(event: Event) -> list[Text]:
    """Formats an event as one line, with the traceback of a failure under it."""
    words, style = _summary(event)
    today = time.localtime(event.time)[:3] == time.localtime()[:3]
    clock = time.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M:%S", time.localtime(event.time))
    lines = [Text.assemble((f"{event.seq:>5}  {clock}  ", "dim"), (one_line(words), style))]
    error = event.payload.get("error")
    if trace := (error if isinstance(error, dict) else event.payload).get("traceback"):
        lines += indented(trace, 19, "dim")
    return lines


def _summary(event: Event) -> tuple[str, str]:
    data: Any = event.payload
    turn = f"turn {data.get('turn')}"
    call = f"  {data.get('kind', 'effect')} {data.get('name')!r}"
    approval = f"  approval {data.get('name', data.get('id'))!r}"
    by = f" by {data['by']}" if "by" in data else ""
    reason = f" ({data['reason']})" if "reason" in data else ""  # An end user is told none.
    note = f" ({clip(data['note'], 400)})" if "note" in data else ""
    match event.type:
        case e.SessionCreated.TYPE:
            return f"created for agent {data['agent']!r}", "dim"
        case e.SessionConfigured.TYPE:
            return f"set up for agent {data['agent']!r}", "dim"
        case e.SignalAdmitted.TYPE:
            return f"signal {data['name']!r}: {brief(data['value'])} (id {data['id']})", "cyan"
        case e.StateChanged.TYPE:
            return f"{data['from']} → {data['to']}{reason}", "dim"
        case e.InputAdmitted.TYPE:
            how = f"{data['receipt']['status']}, {data['policy']}"
            return f"input {brief(data['content'])} ({how}, id {data['input_id']})", "cyan"
        case e.InputPromoted.TYPE:
            return f"input {data['input_id']} goes to {turn}", "dim"
        case e.InputDropped.TYPE:
            text = f" {brief(data['text'])}" if "text" in data else ""
            who = f" by {event.actor}" if event.actor not in ("", "runtime") else ""
            return f"input {data['input_id']}{text} dropped{who}: {data['reason']}", "yellow"
        case e.Backpressure.TYPE:
            return f"queue full ({data['setting']} is {data['limit']})", "yellow"
        case e.ResumeCancelled.TYPE:
            return f"kept paused by {event.actor}", "yellow"
        case e.ScheduleSet.TYPE:
            return f"schedule {data['name']!r} set by {event.actor}", ""
        case e.ScheduleTicked.TYPE:
            return f"schedule {data['name']!r}: tick {data.get('outcome', 'admitted')}", "dim"
        case e.ScheduleRemoved.TYPE:
            return f"schedule {data['name']!r} removed by {event.actor}", ""
        case e.TurnStarted.TYPE:
            version = f" on version {data['app_version']}" if "app_version" in data else ""
            return f"{turn} started{version}", "bold"
        case e.TurnHeld.TYPE:
            return f"{turn} held: version {data['app_version']} does not fit it", "yellow"
        case e.TurnAdopted.TYPE:
            return f"{turn} goes on under version {data['app_version']}", ""
        case e.TurnPatched.TYPE:
            return f"  patch {data['name']!r}: the {'new' if data['value'] else 'old'} path", ""
        case e.TurnResumed.TYPE:
            return f"{turn} resumed", ""
        case e.TurnReleased.TYPE:
            return f"{turn} released from quarantine", ""
        case e.TurnSuspended.TYPE if "limits" in data:
            return f"{turn} suspended: waiting for limit {', '.join(data['limits'])}", "dim"
        case e.TurnSuspended.TYPE:
            return f"{turn} suspended{reason}", "dim"
        case e.TurnCancelling.TYPE:
            return f"{turn} told to stop by {event.actor}", "yellow"
        case e.TurnEnded.TYPE if data["outcome"] == "succeeded":
            return f"{turn} succeeded: {brief(data.get('output'))}", "green"
        case e.TurnEnded.TYPE:
            cleanup = " (clean-up incomplete)" if data.get("cleanup") else ""
            if refused := data.get("refused"):
                cleanup += f" (refused outside turn.cleanup(): {clip(', '.join(refused), 400)})"
            if spent := [f"{each['name']!r} {each['id']}" for each in data.get("signals", ())]:
                cleanup += f" (signals spent: {clip(', '.join(spent), 400)})"
            if "said" in data:
                cleanup += f" (it had said {brief(data['said'], 400)})"
            style = "red" if data["outcome"] == "failed" else "yellow"
            return f"{turn} {data['outcome']}: {clip(data.get('error', ''), 400)}{cleanup}", style
        case e.ItemStarted.TYPE:
            given = data.get("arguments") or data.get("session") or data.get("seconds")
            return f"{call} started{f' with {brief(given)}' if given else ''}", ""
        case e.ItemCompleted.TYPE:
            done = f"settled as done{by}{note}" if by else "done"
            return f"{call} {done}: {brief(data['value'])}", ""
        case e.ItemFailed.TYPE:
            why = data["error"]["message"] if "error" in data else data.get("reason", "")
            return f"{call} failed: {clip(why, 400)}", "red"
        case e.ItemUncertain.TYPE:
            return f"{call} is uncertain: {data['reason']}", "yellow"
        case e.ItemNeedsConfirmation.TYPE:
            return f"{call} needs confirmation ({data['id']})", "yellow"
        case e.ItemCleared.TYPE if data.get("kind") == "receive":
            return f"{call} closed", "dim"
        case e.ItemCleared.TYPE if data.get("runs_again", "yes") != "yes":
            return f"{call} settled as not done{by}{note}: it {RUNS_AGAIN[data['runs_again']]}", ""
        case e.ItemCleared.TYPE:
            return f"{call} cleared to run again{by}{note}", ""
        case e.ItemAbandoned.TYPE:
            return f"{call} is no longer waited for", "dim"
        case e.ItemJoined.TYPE:
            return f"{call} is waited for again", "dim"
        case e.ApprovalRequested.TYPE:
            return f"{approval} asked ({data['id']}): {brief(data['preview'])}", "yellow"
        case (
            e.ApprovalGranted.TYPE
            | e.ApprovalDenied.TYPE
            | e.ApprovalDeniedHeadless.TYPE
            | e.ApprovalExpired.TYPE
        ):
            if not (decision := data.get("value")):
                return f"{approval} {event.type.removeprefix('approval.')}", ""
            verdict = "granted" if decision["approved"] else "denied"
            why = f": {clip(decision['reason'], 400)}" if decision["reason"] else ""
            edit = decision.get("arguments")
            changed = "" if edit is None else f", changed to {brief(edit, 400)}"
            return f"{approval} {verdict} by {decision['by']}{changed}{why}", ""
        case e.ApprovalCancelled.TYPE:
            return f"{approval} withdrawn", "dim"
        case e.QuestionAsked.TYPE:
            return f"  question asked ({data['id']}): {brief(data['preview'])}", "yellow"
        case e.QuestionAnswered.TYPE if "value" in data:
            return f"  question {data['id']} answered{by}: {brief(data['value'])}", ""
        case e.QuestionAnswered.TYPE | e.QuestionExpired.TYPE | e.QuestionCancelled.TYPE:
            return f"  question {data['id']} {event.type.removeprefix('question.')}", "dim"
        case e.ApprovalRelayed.TYPE:
            return f"  {data['type']} in sub-agent {data['session']!r}", "dim"
        case e.OrphanDetected.TYPE:
            return f"{turn} was cut off: its actor or process died", "red"
        case e.RecoveryScanned.TYPE:
            found = [f"{n} {kind.replace('_', ' ')}" for kind, n in data.items() if n]
            return f"recovery found {', '.join(found)}", "magenta"
        case e.SessionTruncated.TYPE if "reason" in data:
            return f"the log was {data['reason']}, so unfinished effects need confirmation", "red"
        case e.SessionTruncated.TYPE:
            return f"a damaged tail was set aside: {brief(data)}", "red"
    return f"{event.type} {brief(data) if data else ''}".rstrip(), "dim"
