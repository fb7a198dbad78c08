"""A scripted model behind a real chat-completions endpoint, which every framework can talk to.

Like a real one, it refuses a history in which a tool call and its result are not paired.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

BREAK, STOP = object(), object()
"""After a call: the connection breaks, or the stream just ends, inside that call's arguments."""
ERROR = object()
"""After text: the stream carries a server's error."""
HANG = object()
"""After text: nothing more comes, until the client leaves."""


class Thought(str):
    """Reasoning, which is streamed before the text."""


class ModelServer:
    """`script(messages)` gives text, a list of text and `(tool, arguments)`, or an HTTP status.

    A status may come as `(status, message, headers)`.
    """

    def __init__(self):
        self.script = lambda messages: "Hello there."
        self.requests, self.offered, self.tools = [], [], []
        self.ids = count(1)
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.model = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def heard(self, request=-1):
        """A request's messages as `(role, text)`, and an assistant's calls by their names."""
        return [
            (each["role"], [call["function"]["name"] for call in each["tool_calls"]])
            if each.get("tool_calls")
            else (each["role"], text_of(each))
            for each in self.requests[request]
            if each["role"] not in ("system", "developer")
        ]


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _is_paired(messages):
    waiting = set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return False
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return False
        waiting |= {call["id"] for call in message.get("tool_calls") or ()}
    return not waiting


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def do_POST(self):
        model = self.server.model
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model.requests.append(messages := request["messages"])
        model.offered = [tool["function"]["name"] for tool in request.get("tools", ())]
        model.tools = request.get("tools", [])
        reply = model.script(messages) if _is_paired(messages) else 400
        if isinstance(reply, int | tuple):
            status, message, headers = (reply, "No.", {}) if isinstance(reply, int) else reply
            body = json.dumps({"error": {"message": message}})
            return self._send(status, "application/json", body, headers=headers)
        reply = [reply] if isinstance(reply, str) else reply
        deltas = list(self._deltas([part for part in reply if type(part) is not object]))
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        if reply[-1] is HANG:
            self._send(200, "text/event-stream", self._events(chunks), missing=100)
            return self.rfile.read(1)
        if reply[-1] is ERROR:
            error = {"error": {"message": "Something broke.", "type": "server_error"}}
            return self._send(200, "text/event-stream", self._events([*chunks, error]))
        if reply[-1] in (BREAK, STOP):
            missing = 100 * (reply[-1] is BREAK)
            return self._send(200, "text/event-stream", self._events(chunks[:-1]), missing)
        reason = "tool_calls" if "tool_calls" in deltas[-1] else "stop"
        usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
        if not request.get("stream"):
            return self._send(200, "application/json", self._whole(reply, reason, usage))
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
        chunks.append({"choices": [], "usage": usage})
        return self._send(200, "text/event-stream", self._events(chunks) + "data: [DONE]\n\n")

    def _whole(self, reply, reason, usage):
        ids = self.server.model.ids
        functions = [
            {"name": p[0], "arguments": json.dumps(p[1])} for p in reply if type(p) is tuple
        ]
        calls = [{"id": f"call_{next(ids)}", "type": "function", "function": f} for f in functions]
        text = "".join(part for part in reply if isinstance(part, str))
        message = {"role": "assistant", "content": text or None, "tool_calls": calls or None}
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        head = {"id": f"chat_{next(ids)}", "object": "chat.completion", "created": 1}
        return json.dumps(head | {"model": "scripted", "choices": choices, "usage": usage})

    def _deltas(self, reply):
        yield {"role": "assistant"}
        for text in (part for part in reply if isinstance(part, str)):
            field = "reasoning_content" if isinstance(text, Thought) else "content"
            yield from ({field: half} for half in (text[:3], text[3:]) if half)
        for index, (name, arguments) in enumerate(p for p in reply if not isinstance(p, str)):
            text, id = json.dumps(arguments), f"call_{next(self.server.model.ids)}"
            function = {"name": name, "arguments": text[:-3]}
            yield {
                "tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]
            }
            yield {"tool_calls": [{"index": index, "function": {"arguments": text[-3:]}}]}

    def _events(self, chunks):
        id = f"chat_{next(self.server.model.ids)}"
        head = {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "scripted"}
        return "".join(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)

    def _send(self, status, type, text, missing=0, headers=()):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", type)
        self.send_header("Content-Length", str(len(body) + missing))
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)
