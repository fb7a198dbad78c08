"""A stdio MCP server that starts quickly. It keeps its notes in memory, and logs them to `log`.

It also lists the tools in `more.json`, if its working folder has that file.
"""

import json
import os
import sys
import threading
import time
import uuid
from pathlib import Path

OBJECT = {"type": "object"}
TOOLS = [
    {"name": "note", "inputSchema": OBJECT},
    {"name": "recall", "inputSchema": OBJECT, "annotations": {"readOnlyHint": True}},
    {"name": "answer", "inputSchema": OBJECT},
]
instance, notes, printing = uuid.uuid4().hex, [], threading.Lock()


def log(line):
    with open("log", "a") as file:
        print(line, file=file)


def call(name, arguments, meta):
    if name == "answer":
        return arguments
    if "text" in arguments:
        notes.append(arguments["text"])
        log(arguments["text"])
        while os.path.exists(arguments.get("gate", "")):
            time.sleep(0.01)
        if arguments.get("die"):
            print("Out of ink.", file=sys.stderr, flush=True)
            os._exit(3)
    variables = {key: value for key, value in os.environ.items() if key.startswith("NOTES_")}
    known = {"instance": instance, "notes": notes, "tool": name, "env": variables}
    known |= {"arguments": arguments, "action": meta.get("tenure/action_id")}
    known |= {"reversed key": variables.get("NOTES_KEY", "")[::-1]}
    return {"content": [{"type": "text", "text": json.dumps(known)}], "structuredContent": known}


def respond(message):
    method, params, result = message["method"], message.get("params", {}), {}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
        result = {"protocolVersion": "2025-11-25", **about}
    elif method == "tools/list":
        more = Path("more.json")
        result = {"tools": TOOLS + (json.loads(more.read_text()) if more.exists() else [])}
    elif method == "tools/call":
        result = call(params["name"], params.get("arguments", {}), params.get("_meta", {}))
    with printing:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)


if __name__ == "__main__":
    if "--needs-key" in sys.argv and "NOTES_KEY" not in os.environ:
        sys.exit("NOTES_KEY is not set.")
    print("a banner on stdout", flush=True)
    for message in map(json.loads, sys.stdin):
        if message["method"] == "notifications/cancelled":
            log("cancelled")
        elif "id" in message and "--one-at-a-time" in sys.argv:
            respond(message)
        elif "id" in message:
            threading.Thread(target=respond, args=(message,), daemon=True).start()
