"""Talks to an OpenID Connect provider, as a public client. Blocking."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.common.security import generate_token
from authlib.integrations.httpx_client import OAuth2Client

from tenure.extensions.broker.policy import Provider
from tenure.extensions.urls import secure
from tenure.kernel.errors import DependencyUnavailable, Unauthenticated, UnsupportedCapability

LOGIN_SECONDS = 300
_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"

Tokens = dict[str, Any]
LoginPrompt = Callable[[str, str | None], None]
"""Shows the person where to log in, and the code to type there, if any."""


class OAuth:
    """The login, refresh and revocation flows of one provider."""

    def __init__(self, name: str, provider: Provider) -> None:
        self._name, self._provider = name, provider
        self._metadata: dict[str, Any] = {}

    def by_browser(self, prompt: LoginPrompt) -> Tokens:
        """The authorization code flow with PKCE, answered on a loopback port."""
        verifier = generate_token(64)
        with _Redirects() as redirects, self._client() as client:
            client.redirect_uri = f"http://127.0.0.1:{redirects.server_port}/callback"
            url, redirects.state = client.create_authorization_url(
                self._endpoint("authorization"), code_verifier=verifier, scope=self._provider.scope
            )
            prompt(url, None)
            answer = redirects.wait()
            if "code" not in answer:
                raise self._refused(answer.get("error", "no one logged in within five minutes"))
            return self._fetch(
                client, "authorization_code", code=answer["code"], code_verifier=verifier
            )

    def by_device(self, prompt: LoginPrompt) -> Tokens:
        with self._client() as client:
            form = {"client_id": self._provider.client_id, "scope": self._provider.scope}
            url = self._endpoint("device_authorization")
            reply = client.request("POST", url, data=form, withhold_token=True)
            code = reply.raise_for_status().json()
            prompt(code["verification_uri"], code["user_code"])
            interval, deadline = code.get("interval", 5), time.monotonic() + code["expires_in"]
            while time.monotonic() < deadline:
                time.sleep(interval)
                try:
                    return self._fetch(client, _DEVICE_GRANT, device_code=code["device_code"])
                except AuthlibBaseError as error:
                    if error.error not in ("authorization_pending", "slow_down"):
                        raise
                    interval += 5 * (error.error == "slow_down")
        raise self._refused("the code expired")

    def subject(self, tokens: Tokens) -> str:
        with self._client():
            headers = {"Authorization": f"Bearer {tokens['access_token']}"}
            reply = httpx2.get(self._endpoint("userinfo"), headers=headers)
            return str(reply.raise_for_status().json()["sub"])

    def refresh(self, refresh_token: str, scope: str | None, resource: str) -> Tokens:
        """New tokens, of which the access token is narrowed to one resource (RFC 8707)."""
        with self._client() as client:
            narrowing = {"resource": resource} | ({"scope": scope} if scope else {})
            return dict(client.refresh_token(self._endpoint("token"), refresh_token, **narrowing))

    def revoke(self, refresh_token: str) -> None:
        with self._client() as client:
            url = self._endpoint("revocation")
            client.revoke_token(url, refresh_token, "refresh_token").raise_for_status()

    def _fetch(self, client: Any, grant_type: str, **proof: str) -> Tokens:
        return dict(client.fetch_token(self._endpoint("token"), grant_type=grant_type, **proof))

    def _endpoint(self, kind: str) -> str:
        issuer = self._provider.issuer.rstrip("/")
        if not self._metadata:
            reply = httpx2.get(f"{issuer}/.well-known/openid-configuration", follow_redirects=False)
            metadata = reply.raise_for_status().json()
            if metadata["issuer"].rstrip("/") != issuer:
                raise ValueError("it names another issuer")
            named = {f"{key}_endpoint": url for key, url in self._provider.endpoints.items()}
            self._metadata = metadata | named
        if f"{kind}_endpoint" not in self._metadata:
            raise UnsupportedCapability(
                f"{issuer} lists no {kind.replace('_', ' ')} endpoint.",
                f"If it has one, give it as endpoints.{kind} under [logins.{self._name}].",
            )
        return secure(self._metadata[f"{kind}_endpoint"])

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            with OAuth2Client(
                self._provider.client_id,
                token_endpoint_auth_method="none",
                revocation_endpoint_auth_method="none",
                code_challenge_method="S256",
                timeout=15,
            ) as client:
                yield client
        except AuthlibBaseError as error:
            raise self._refused(str(error.error)) from None
        except (httpx2.HTTPError, ValueError, KeyError) as error:
            raise DependencyUnavailable(
                f"The login provider {self._provider.issuer} gave no usable answer: {error}.",
                f"Check [logins.{self._name}] in policy.toml, and the network.",
            ) from None

    def _refused(self, why: str) -> Unauthenticated:
        return Unauthenticated(
            f"The login to {self._name} was refused: {why}.", f"Run `tenure login {self._name}`."
        )


class _Redirects(HTTPServer):
    """Takes the browser's one redirect. Any page can reach this port, so `state` must match."""

    timeout = 1

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Redirect)
        self.state = ""
        self.answer: dict[str, str] = {}

    def wait(self) -> dict[str, str]:
        deadline = time.monotonic() + LOGIN_SECONDS
        while not self.answer and time.monotonic() < deadline:
            self.handle_request()
        return self.answer


class _Redirect(BaseHTTPRequestHandler):
    server: _Redirects
    timeout = 2  # browsers open connections that they never use

    def do_GET(self) -> None:
        answer = {key: values[0] for key, values in parse_qs(urlsplit(self.path).query).items()}
        if answer.get("state") != self.server.state:
            return self.send_error(400, "This is not the login that Tenure is waiting for")
        self.server.answer = answer
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(b"You can close this page and go back to the terminal.\n")
        return None

    def log_message(self, *_: object) -> None:
        """The request line holds the authorization code."""
