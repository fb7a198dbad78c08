"""Plays a transcript's commands to the kernel, as a host with a slot always free would.

A command is a verb, its operands, and `name=value` options. Inputs and calls go by the names that
the transcript gives them. What a command prints is its events, and then its reply or refusal.
"""

from itertools import count

from tenure import Answered, Receipt, TenureError
from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.decide import decide
from tenure.kernel.events import Origin, SessionKey
from tenure.kernel.model import SessionState
from tenure.kernel.rules import turns
from tenure.kernel.transaction import Rules, Transaction

KEY = SessionKey("default", "session")
CONTROLS = ("interrupt", "pause", "resume", "retry", "close", "archive")


class Driver:
    def __init__(self):
        self.session, self.rules, self.now = SessionState(KEY), Rules(), 1000.0
        self.log, self.rows = [], {}
        self.refusal = None
        self.in_memory = 0
        self._ids = count(1)
        self._attempts, self._runs, self._questions = [], {}, {}
        self.do("create")

    def do(self, line):
        verb, *words = line.split()
        operands = [word for word in words if "=" not in word]
        options = dict(word.split("=") for word in words if "=" in word)
        origin = Origin("tester", options.pop("request", f"request-{next(self._ids)}"))
        if verb in CONTROLS:
            command = COMMANDS[verb]()
        else:
            command = getattr(self, f"_{verb}")(*operands, **options)
        change = Transaction(self.session, self.rules, self.now, self.rows)
        change.in_memory = self.in_memory
        try:
            reply, self.refusal = _reply(decide(change, command, origin)), None
        except TenureError as refusal:
            reply, self.refusal = f"refused {refusal.code}", refusal
        if turns.ready_at(self.session) == 0:
            decide(change, c.Run(alone=False))
        self._commit(change)
        return [*map(self._shown, change.events), *([f"=> {reply}"] if reply else [])]

    def _commit(self, change):
        self.rows |= self.session.take_rows()
        self.log += change.events
        self.in_memory = change.in_memory
        for event in change.events:
            if event.type in ("turn.started", "turn.resumed"):
                self._attempts.append(event.payload.get("attempt", event.seq))
            elif event.type in ("approval.requested", "item.needs_confirmation"):
                self._questions[event.payload["call"]] = event.payload["id"]
            elif event.type == "item.started":
                self._runs[event.payload["call"]] = event.payload.get("run")

    def _shown(self, event):
        payload = event.payload
        if event.type == "session.runner.state.changed":
            return f"{payload['from']} -> {payload['to']}"
        if event.type == "session.recovery.scanned":
            return " ".join([event.type, *(f"{kind}={n}" for kind, n in payload.items() if n)])
        about = [payload.get(name) for name in ("input_id", "call", "outcome", "cleanup")]
        if event.type == "turn.resumed" and "attempt" in payload:
            about = ["in memory"]
        return " ".join([event.type, *filter(None, about)])

    def _attempt(self, attempt="latest"):
        return self._attempts[{"latest": -1, "old": -2}[attempt]]

    # ---- The host ----

    def _set(self, **rules):
        numbers = {name: int(value) for name, value in rules.items() if value.isdigit()}
        self.rules = self.rules._replace(**rules | numbers)
        return c.Wake()

    def _wait(self, seconds):
        self.now += float(seconds)
        return c.Wake()

    def _deadline(self):
        return c.Overdue(self._attempt())

    def _recover(self, owner="dead", running=None):
        self.in_memory = 0
        live = frozenset([self._runs[running]] if running else [])
        return c.Recover(live, blame=True, may_still_land=owner == "frozen")

    def _evict(self):
        self.in_memory = 0
        return c.Wake()

    def _lose_agent(self):
        self.rules, self.in_memory = self.rules._replace(agents=("another",)), 0
        return c.Wake()

    # ---- Callers ----

    def _create(self):
        return c.Create()

    def _send(self, id, policy=None, key=None, content=None):
        return c.Send(content or id, id, policy, key)

    def _steer(self, id):
        return self._send(id, "steer")

    def _withdraw(self, id):
        return COMMANDS["withdraw"](id)

    def _approve(self, name):
        return COMMANDS["respond"](self._questions.get(name, name), "approve")

    def _deny(self, name):
        return COMMANDS["respond"](self._questions.get(name, name), "deny")

    def _resolve(self, name, verdict):
        return COMMANDS["resolve"](self._questions.get(name, name), verdict)

    # ---- The agent ----

    def _step(self, name, how="completed", **which):
        event = {
            "completed": _of("step", name, e.ItemCompleted, value=name),
            "failed": _of("step", name, e.ItemFailed, error={}),
            "started": _of("step", name, e.ItemStarted),
        }[how]
        return c.RecordStep(self._attempt(**which), event)

    def _effect(self, name, *traits, **which):
        spec = _of("effect", name, arguments=[], fingerprint=name, in_cleanup="cleanup" in traits)
        spec.idempotent, spec.reconcilable = "idempotent" in traits, "reconcilable" in traits
        attempt, doubt = self._attempt(**which), "It may repeat." if "doubted" in traits else None
        return c.Begin(attempt, spec, f"{attempt}.{next(self._ids)}", doubt)

    def _effect_ends(self, name, how):
        cut_off = {"reason": "It was cut off.", "lingers": True, "cut_off": True}
        ending = {
            "returning": ("completed", {"value": name}),
            "raising": ("failed", {"error": {}, "safe": False}),
            "not_done": ("failed", {"error": {}, "safe": True, "not_done": True}),
            "uncertain": ("uncertain", cut_off | {"running": False}),
            "timed_out": ("uncertain", cut_off | {"running": True}),
            "parked": ("parked", {}),
            "unstarted": ("unstarted", {}),
        }[how]
        return c.EffectEnded(name, self._runs[name], *ending)

    def _doubt(self, name):
        return c.Doubt(self._attempt(), name, "Its record cannot be used.")

    def _reconcile(self, name, finding):
        return c.Reconciled(self._attempt(), name, finding, {"value": name, "reason": "failed."})

    def _timer(self, name, seconds):
        return c.Begin(self._attempt(), _of("timer", name, seconds=float(seconds)))

    def _abandon(self, name, kind):
        return c.Mark(self._attempt(), _of(kind, name, e.ItemAbandoned, after=""))

    def _ask(self, name, timeout=None, under=None):
        spec = _of("approval", name, preview=None, editable=False, timers=[under] if under else [])
        return c.Begin(self._attempt(), spec, timeout=timeout and float(timeout))

    def _steering(self, name):
        return c.Begin(self._attempt(), _of("steering", name))

    def _model_down(self):
        return c.Hold(self._attempt(), "The model is down.")

    def _suspend(self, heard="all", inside=None):
        seq = self.session.seq if heard == "all" else 0
        return c.Suspend(self._attempt(), "waiting", seq, [inside] if inside else [])

    def _end(self, outcome="succeeded", of=None, **which):
        return c.End(self._attempt(**which), e.TurnEnded(outcome=outcome, causes=of and [of]))


def _of(kind, name, type=e.CallSpec, **fields):
    return type(name, kind, name, task="", **fields)


def _reply(reply):
    if isinstance(reply, Answered):
        return reply.runs_again and f"runs again: {reply.runs_again}"
    if isinstance(reply, Receipt):
        words = [reply.status, reply.code, reply.position, reply.merged_into]
        return " ".join(map(str, filter(None, [*words, reply.duplicate and "duplicate"])))
    return reply[0].name.lower() if type(reply) is tuple else None
