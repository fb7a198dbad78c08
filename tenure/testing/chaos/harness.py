"""Runs a chaos test: starts the hosts' processes, injects faults, and checks the result."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random
from typing import Any

import psutil
from pydantic_core import to_json

from tenure.host.assembly import assemble
from tenure.journal.reading import Reader
from tenure.kernel.errors import CannotStart
from tenure.kernel.events import Json, ScheduleTicked, SignalAdmitted
from tenure.ports.store import FIRST_KEY
from tenure.testing import programs, scripted
from tenure.testing.invariants import check, log_of
from tenure.testing.recorder import FileRecorder, Violation, grouped
from tenure.testing.runtime import scratch_settings

_START_SECONDS = 120
_BLOCK_SECONDS = 3.0
_TARGET = "from tenure.testing.chaos.target import main; main()"


@dataclass(frozen=True)
class ChaosReport:
    """What a chaos run did, and the invariants that it found broken."""

    seed: int
    seconds: float
    faults: int
    faults_by_kind: dict[str, int]
    inputs: int
    """How many were acknowledged."""
    outcomes: dict[str, int]
    """Counts by outcome, of the results that reached a caller."""
    effects: int
    used: dict[str, int]
    """Counts of signals, ticks of schedules, calls under a shared limit, and workers."""
    violations: list[Violation]


class ChaosHarness:
    """A chaos test of hosts on this machine. A subclass brings its own servers and faults.

    It overrides `prepare` to start what it needs and fill in `settings`, and `faults` to add its
    own. A fault is a method with no arguments, which is counted under its name. A lasting fault
    schedules its own end with `later`.
    """

    target_command = (sys.executable, "-c", _TARGET)
    """The command that starts a host's process."""

    def __init__(
        self,
        folder: Path,
        seed: int,
        *,
        app: str | None = None,
        inputs: Sequence[Json] = ("Hello",),
        hosts: int = 1,
        settings: dict[str, Any] | None = None,
    ) -> None:
        """With no `app`, the scripted agent runs, and makes every kind of call."""
        self.folder, self.seed, self.random = folder.absolute(), seed, Random(seed)
        self.settings: dict[str, Any] = {"idle_timeout": 0.3, "lease_ttl": 3, "approvals": "ask"}
        self.settings |= {"worker_block_timeout": _BLOCK_SECONDS} | (settings or {})
        self.settings |= {} if app else {"limits": scripted.LIMITS}
        self.recorder = FileRecorder(self.folder / "notes")
        # A user's agent may cost money, and need many seconds for a step.
        pace = (4, 0.5, 3) if app else (12, 0.05, 10)
        self.job: dict[str, Json] = {"app": app, "inputs": list(inputs)}
        self.job |= zip(("callers", "pause", "kills_a_second"), pace, strict=True)
        # Of the rounds of kills, this share is of so many sessions. Others are weighted by path.
        self.job |= {"session_share": 0.6, "at_once": 1, "weights": {}}
        self.drain_timeout = 120.0
        """Seconds for all work to end, after the last fault."""
        self.processes: list[subprocess.Popen[bytes]] = []
        self._hosts, self._launches = hosts, 0
        self._undo: list[tuple[float, Callable[[], object]]] = []
        self._violations: list[Violation] = []
        self._made: set[str] = set()

    # ---- For subclasses ----

    def prepare(self, resources: ExitStack) -> None:
        """Runs before any host starts. `resources` is closed after the check."""

    def faults(self) -> dict[Callable[[], object], float]:
        """Each fault with its weight. One that returns False was not made, and is not counted."""
        faults = self.worker_faults()
        kills = 0.5 if faults else 1  # A host with workers takes longer to start again.
        return faults | {self.fail_store: 2, self.stop_process: 1, self.kill_process: kills}

    def worker_faults(self) -> dict[Callable[[], object], float]:
        if not self.settings.get("workers"):
            return {}
        return {self.kill_worker: 1, self.stop_worker: 1, self.ask_for_reload: 0.5}

    def later(self, seconds: float, undo: Callable[[], object]) -> None:
        self._undo.append((time.monotonic() + seconds, undo))

    def kill_process(self) -> bool:
        """Kills and replaces a host, but only one that has opened its store."""
        slot = self.random.randrange(len(self.processes))
        if self.processes[slot].pid not in self._pids("up"):
            return False
        _kill(self.processes[slot])
        self.processes[slot] = self._launch(slot)
        return True

    def stop_process(self) -> None:
        """Freezes a host with SIGSTOP. Among several, sometimes for longer than its lease."""
        process, ttl = self.random.choice(self.processes), self.settings["lease_ttl"]
        process.send_signal(signal.SIGSTOP)
        seconds = 1.5 * ttl if self._hosts > 1 and self.random.random() < 0.2 else 0.3
        self.later(seconds, lambda: process.send_signal(signal.SIGCONT))

    def kill_worker(self) -> bool:
        return self._signal_worker(signal.SIGKILL) is not None

    def stop_worker(self) -> bool:
        """Freezes a worker, sometimes for so long that its host has to kill it."""
        if worker := self._signal_worker(signal.SIGSTOP):
            seconds = 2 * _BLOCK_SECONDS if self.random.random() < 0.3 else 0.3
            self.later(seconds, lambda: _signal(worker, signal.SIGCONT))
        return worker is not None

    def ask_for_reload(self) -> None:
        """The host also counts a `reload`, if it comes about."""
        _send_line(self.random.choice(self.processes), "reload")

    def _signal_worker(self, number: int) -> psutil.Process | None:
        """Spares the workers of a host that is not ready, whose start would rightly fail."""
        latest = self.recorder.seen("worker")[-2 * self.settings["workers"] * self._hosts :]
        ready = self._pids("ready")
        for note in self.random.sample(latest, len(latest)):
            with suppress(psutil.Error):
                worker = psutil.Process(note["pid"])
                is_spared = ready.isdisjoint(parent.pid for parent in worker.parents())
                is_same = worker.create_time() == note["started"]
                if is_same and not is_spared and _signal(worker, number):
                    return worker
        return None

    def fail_store(self) -> bool:
        process = self.random.choice(self.processes)
        if ready := process.pid in self._pids("ready"):
            _send_line(process, f"fail-store {self.random.choice([0.02, 0.1, 0.4])}")
        return ready

    # ---- The run ----

    def run(self, enough: Callable[[float, Counter[str]], bool]) -> ChaosReport:
        """Makes faults until `enough(seconds, faults)`, which may also show the progress.

        Each kind of fault is made once before chance takes over, and the run is not over until
        then, so that a short run has them all.
        """
        self.recorder.folder.mkdir(parents=True)
        with ExitStack() as resources:
            self.prepare(resources)
            self._require_empty_store()
            with ExitStack() as hosts:
                hosts.callback(self._kill_all)
                self._start()
                began = time.monotonic()
                while not self._over(time.monotonic() - began, enough):
                    time.sleep(self.random.uniform(0.2, 0.7))
                    self._inject_fault()
                seconds = time.monotonic() - began
                self._drain()
            return self._check(seconds)

    def _over(self, seconds: float, enough: Callable[[float, Counter[str]], bool]) -> bool:
        if self._unmade() and seconds < _START_SECONDS:
            return False
        return enough(seconds, self._fault_counts())

    def _require_empty_store(self) -> None:
        with ExitStack() as resources:
            if self._reader(resources).store.keys(FIRST_KEY, 1):
                raise CannotStart(
                    "The store has sessions in it, and chaos would run and answer them.",
                    "Give it an empty database.",
                )

    def _start(self) -> None:
        self._spare = self._spawn()
        for slot in range(self._hosts):
            self.processes.append(self._launch(slot))
        deadline = time.monotonic() + _START_SECONDS
        while len(self._pids("ready")) < self._hosts:
            if time.monotonic() > deadline or any(p.poll() is not None for p in self.processes):
                raise CannotStart(f"The host did not start: {self._log_tail()}", "Mend that.")
            time.sleep(0.05)

    def _inject_fault(self) -> None:
        self._undo_until(time.monotonic())
        self._restart_exited()
        # A fault may have to wait, as for a worker to start, and the others go ahead meanwhile.
        weights = self.faults()
        for fault in self._unmade() + self.random.choices(list(weights), list(weights.values())):
            if fault() is not False:
                self._made.add(fault.__name__)
                self.recorder.note("fault", "", fault=fault.__name__.replace("_", " "))
                return

    def _unmade(self) -> list[Callable[[], object]]:
        weights = self.faults()
        return [each for each in weights if weights[each] and each.__name__ not in self._made]

    def _restart_exited(self) -> None:
        for slot, process in enumerate(self.processes):
            if process.poll() is not None:
                self._on_exit(process)
                self.processes[slot] = self._launch(slot)

    def _drain(self) -> None:
        self._undo_until(float("inf"))
        deadline = time.monotonic() + self.drain_timeout
        for process in self.processes:
            _send_line(process, "drain")
        for process in self.processes:
            try:
                if process.wait(max(0, deadline - time.monotonic())):
                    self._on_exit(process)
            except subprocess.TimeoutExpired:
                detail = (
                    f"A host was still at work {self.drain_timeout:.0f} s after the last fault."
                )
                self._violations.append(Violation("all work ends", "", detail))

    def _check(self, seconds: float) -> ChaosReport:
        notes, faults = list(self.recorder.all_notes()), self._fault_counts()
        with ExitStack() as resources:
            reader = self._reader(resources)
            violations = [*self._violations, *check(reader, notes), *self._limit_breaches()]
            logged = Counter(v.type for key in reader.every_key() for v in log_of(reader, key))
        saw = Counter(note["saw"] for note in notes)
        used = {
            "signals": logged[SignalAdmitted.TYPE],
            "ticks": logged[ScheduleTicked.TYPE],
            "limited effects": saw["limited"],
            "workers": saw["worker"],
        }
        inputs = {n["input"] for n in notes if n["saw"] == "receipt" and n["accepted"]}
        outcomes = {n["input"]: n["outcome"] for n in notes if n["saw"] == "result"}
        return ChaosReport(
            self.seed,
            round(seconds, 1),
            faults.total(),
            dict(faults),
            len(inputs),
            dict(Counter(outcomes.values())),
            saw["ran"],
            used,
            violations,
        )

    def _limit_breaches(self) -> Iterator[Violation]:
        """A host that is taken for dead may pass a limit, so of several each is judged alone."""
        notes = self.recorder.seen("limited")
        is_alone = self._hosts == 1 and self.settings.get("backend") != "ray"
        for runs in [notes] if is_alone else grouped(notes, "pid").values():
            changes = [each for run in runs for each in ((run["began"], 1), (run["ended"], -1))]
            most = max(accumulate(change for _, change in sorted(changes)), default=0)
            if most > scripted.LIMITS[programs.LIMIT]["concurrency"]:
                yield Violation("a limit holds", "", f"{most} effects ran under it at once.")

    def _undo_until(self, now: float) -> None:
        due, self._undo = self._undo, [each for each in self._undo if each[0] > now]
        for when, undo in due:
            if when <= now:
                undo()

    def _fault_counts(self) -> Counter[str]:
        return Counter(note["fault"] for note in self.recorder.seen("fault"))

    def _pids(self, stage: str) -> set[int]:
        return {note["pid"] for note in self.recorder.seen(stage)}

    def _reader(self, resources: ExitStack) -> Reader:
        ports = assemble(scratch_settings(str(self.folder / "home-0"), self.settings), resources)
        return Reader(ports.store, ports.blobs)

    # ---- Processes ----

    def environment(self) -> Mapping[str, str]:
        return os.environ

    def _spawn(self) -> subprocess.Popen[bytes]:
        with open(self.folder / "hosts.log", "ab") as log:
            return subprocess.Popen(
                self.target_command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self.environment(),
                process_group=0,
            )

    def _launch(self, slot: int) -> subprocess.Popen[bytes]:
        process, self._spare = self._spare, self._spawn()
        self._launches += 1
        job = self.job | {
            "name": f"{self.seed}.{self._launches}",
            "home": str(self.folder / f"home-{slot}"),
            "notes": str(self.recorder.folder),
            "settings": self.settings,
        }
        _send_line(process, to_json(job).decode())
        return process

    def _on_exit(self, process: subprocess.Popen[bytes]) -> None:
        if process.pid in self._pids("ready") or not self._start_was_refused():
            detail = f"A host exited with status {process.returncode}: {self._log_tail()}"
            self._violations.append(Violation("nothing crashes by itself", "", detail))
        _kill(process)

    def _start_was_refused(self) -> bool:
        """Whether a host that exited before it was ready had met a fault, and so was right to."""
        return False

    def _log_tail(self) -> str:
        return (self.folder / "hosts.log").read_text(errors="replace").strip()[-2000:]

    def _kill_all(self) -> None:
        for process in [*self.processes, self._spare]:
            _kill(process)


def _signal(process: psutil.Process, number: int) -> bool:
    with suppress(psutil.Error):
        process.send_signal(number)
        return True
    return False


def _send_line(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.write(f"{line}\n".encode())


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kills the process with its group, so that nothing that the agent started is left."""
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert process.stdin
    process.stdin.close()
