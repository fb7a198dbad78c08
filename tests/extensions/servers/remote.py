"""The official SDK's server on loopback, with its own OAuth provider or with a key."""

import asyncio
import json
import socket
import threading
import uuid
from contextlib import contextmanager
from urllib.parse import parse_qs

import uvicorn
from mcp.server.auth import provider as auth
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from starlette.requests import Request
from starlette.responses import JSONResponse, Response


class Provider:
    """Everyone who asks is logged in at once. Access tokens are always about to expire."""

    def __init__(self):
        self.clients, self.issued = {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code, terms = uuid.uuid4().hex, params.model_dump(exclude={"state", "scopes"})
        self.issued[code] = auth.AuthorizationCode(
            code=code, client_id=client.client_id, scopes=params.scopes, expires_at=2**33, **terms
        )
        return auth.construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.issued.pop(code, None)

    async def load_access_token(self, token):
        return self.issued.get(token)

    async def exchange_authorization_code(self, client, proof, *_):
        access, refresh = uuid.uuid4().hex, uuid.uuid4().hex
        terms = {"client_id": client.client_id, "scopes": proof.scopes}
        self.issued[access] = auth.AccessToken(token=access, **terms)
        self.issued[refresh] = auth.RefreshToken(token=refresh, **terms)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=20)

    load_refresh_token = load_authorization_code
    exchange_refresh_token = exchange_authorization_code


class Remote:
    """`notes` is the ledger. The next call meets `fault`, which is a status and when it comes."""

    def __init__(self, origin, oauth, legacy):
        self.url, self.notes, self.fault = f"{origin}/mcp", [], None
        self.resources, self.sessions, self.takes_resource = [], set(), True
        self._oauth, self._legacy = oauth, legacy
        settings = AuthSettings(
            issuer_url=origin,
            resource_server_url=self.url,
            validate_token_resource=False,
            required_scopes=["notes"],
            client_registration_options=ClientRegistrationOptions(enabled=True),
        )
        how = {"auth_server_provider": Provider(), "auth": settings} if oauth else {}
        server = MCPServer("notes", log_level="CRITICAL", **how)

        @server.tool()
        def note(text: str) -> int:
            self.notes.append(text)
            return len(self.notes)

        self._app = server.streamable_http_app()

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        body = await (request := Request(scope, receive)).body()
        unread = [{"type": "http.request", "body": body}]

        async def again():
            return unread.pop() if unread else await receive()

        if answer := self._refusal(request, body):
            return await answer(scope, receive, send)
        if self.fault and b"tools/call" in body:
            (status, when), self.fault = self.fault, None
            if when == "after":
                await self._app(scope, again, lambda message: asyncio.sleep(0))
            return await Response(status_code=status)(scope, receive, send)
        return await self._app(scope, again, send)

    def _refusal(self, request, body):
        if request.url.path in ("/authorize", "/token"):
            named = parse_qs(body.decode() or request.url.query).get("resource")
            self.resources.append(named)
            if named and not self.takes_resource and body:
                return JSONResponse({"error": "invalid_target"}, 400)
        elif request.url.path == "/mcp":
            self.sessions |= {request.headers.get("mcp-session-id")} - {None}
            if not self._oauth and request.headers.get("authorization") != "Bearer hunter-two":
                return Response(status_code=401)
            if self._legacy and body and json.loads(body).get("method") == "server/discover":
                return Response(status_code=400)
        return None


@contextmanager
def remote_server(*, oauth=False, legacy=False):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = Remote(f"http://127.0.0.1:{listener.getsockname()[1]}", oauth, legacy)
        config = uvicorn.Config(
            remote, log_config=None, interface="asgi3", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield remote
        finally:
            server.should_exit = True
            thread.join()
