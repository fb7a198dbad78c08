import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tenure.extensions.author import Failed, command, serve

GRANDPARENT = """
import os, subprocess, sys
sleeper = subprocess.Popen(["sleep", "600"], start_new_session=True, env=eval(sys.argv[2]))
print(os.getppid(), os.getpid(), sleeper.pid, file=open(sys.argv[1], "a"), flush=True)
sleeper.wait()
"""


def append(log, line):
    with open(log, "a") as file:
        file.write(f"{line}\n")


def wait_while(condition):
    while condition():
        time.sleep(0.01)


@command
def echo(**given):
    print("printed, and no result")
    return given


@command
def look(call):
    return {"env": dict(os.environ), "settings": call.settings, "terminal": os.isatty(0)}


@command
def upper():
    sys.stdout.buffer.write(sys.stdin.buffer.read().upper())
    print("a diagnostic", file=sys.stderr)


@command
def ask(call):
    return f"You said {call.ask('Which one?')}."


@command
async def wrong():
    return "seven"


def act(call, log, how):
    append(log, call.action_id or os.getpid())
    if how in ("family", "hidden family", "leave family"):
        environment = "{'PATH': os.defpath}" if how == "hidden family" else "None"
        subprocess.Popen([sys.executable, "-c", GRANDPARENT, f"{log}.pids", environment])
        wait_while(lambda: not Path(f"{log}.pids").exists() or not Path(f"{log}.pids").read_text())
    match how:
        case "fail":
            raise ValueError("it went wrong")
        case "decline":
            raise Failed("not today", done=False)
        case "garble":
            return 7
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "wait" | "family" | "hidden family":
            wait_while(lambda: not Path(f"{log}.go").exists())
        case "flood":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.Popen(["yes"])
            subprocess.Popen(["yes"], stdout=sys.stderr)
            while True:
                call.progress("busy")
        case "stall":
            ctypes.PyDLL(None).sleep(600)  # holds the GIL, so the channel's thread stops too
        case "babble":
            os.write(3, b"this is not JSON\n")
            time.sleep(600)
    return "done, version 1"


@command
def read(call, log, how):
    return act(call, log, how)


@command
def put(call, log, how):
    return act(call, log, how)


@command
def write(call, log, how):
    return act(call, log, how)


@command
def brief(call, log, how):
    return act(call, log, how)


@command
def send(call, log, how, cents, gate):
    if gate:
        stopping = []
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
        append(gate, "waiting")
        wait_while(lambda: Path(gate).exists() and not stopping)
    access = call.admit()
    if how == "tell":
        append(log, access.credential)
        return f"I hold {access.credential}"
    return act(call, log, how)


@command
def send_if(call, log):
    call.admit()
    return act(call, log, "return")


@command
def is_stocked(log):
    return not Path(f"{log}.sold").exists()


if __name__ == "__main__":
    serve()
