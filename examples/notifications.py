"""A receiver for `notify_url`, which checks the signature and says what waits for staff.

python examples/notifications.py
"""

import asyncio
import base64
import hmac
import json
import secrets
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import tenure

KEY = secrets.token_bytes(32)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        id, sent_at = self.headers["webhook-id"], int(self.headers["webhook-timestamp"])
        signature = hmac.digest(KEY, f"{id}.{sent_at}.".encode() + body, "sha256")
        expected = f"v1,{base64.b64encode(signature).decode()}"
        is_genuine = hmac.compare_digest(expected, self.headers["webhook-signature"])
        if not is_genuine or abs(time.time() - sent_at) > 300:
            return self.send_error(401)
        data = json.loads(body)["data"]
        print(f"Session {data['session_id']} waits for the {data['kind']} of {data['name']}.")
        self.send_response(204)
        return self.end_headers()


async def agent(turn: tenure.Turn) -> str:
    return "Refunded." if await turn.approve("refund", preview=turn.text) else "Refused."


async def main() -> None:
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        url = f"http://127.0.0.1:{server.server_port}/tenure"
        secret = f"whsec_{base64.b64encode(KEY).decode()}"
        async with tenure.open(agent, notify_url=url, notify_secret=secret) as runtime:
            session = runtime.session("order-7")
            receipt = await session.send("Refund order 7.")
            await asyncio.to_thread(server.handle_request)

            await session.approve((await session.snapshot()).pending[0].id)
            print((await session.result(receipt.input_id)).output)


if __name__ == "__main__":
    asyncio.run(main())
