"""A small payment service. It charges the customer `unlucky`, then loses its reply.

It does not spot a repeated request: whoever sends one twice is charged twice.
"""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Bank(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int, key: str) -> None:
        super().__init__(("127.0.0.1", port), _Teller)
        self.key = key
        self.charges: list[dict] = []
        self.lock = threading.Lock()


class _Teller(BaseHTTPRequestHandler):
    server: Bank

    def do_POST(self) -> None:
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._has_key():
            return
        if order["customer"] == "broke":
            self.send_error(402, "no funds")
            return
        with self.server.lock:
            charge = order | {"receipt": len(self.server.charges) + 1, "action": self._action()}
            self.server.charges.append(charge)
        print("charged", json.dumps(charge), flush=True)
        if order["customer"] != "unlucky":
            self._reply(charge)

    def do_GET(self) -> None:
        if not self._has_key():
            return
        if found := [each for each in self.server.charges if each["action"] == self._action()]:
            self._reply(found[0])
        else:
            self.send_error(404)

    def _has_key(self) -> bool:
        if not (has := self.headers["Authorization"] == f"Bearer {self.server.key}"):
            self.send_error(401, "wrong key")
        return has

    def _action(self) -> str:
        return self.path.removeprefix("/charges/")

    def _reply(self, charge: dict) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(charge).encode())

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    Bank(int(sys.argv[1]) if sys.argv[1:] else 8742, os.environ["BANK_KEY"]).serve_forever()
