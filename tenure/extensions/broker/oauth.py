"""Talks to an OAuth or OpenID Connect provider, as a public client. Blocking."""

import json
import time
from base64 import urlsafe_b64decode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.common.security import generate_token
from authlib.integrations.httpx_client import OAuth2Client

from tenure.extensions.broker.policy import Provider
from tenure.extensions.urls import secure, shown
from tenure.kernel.errors import DependencyUnavailable, Unauthenticated, UnsupportedCapability

LOGIN_SECONDS = 300
_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"

Tokens = dict[str, Any]
LoginPrompt = Callable[[str, str | None], None]
"""Shows the person where to log in, and the code to type there, if any."""


class OAuth:
    """The login, refresh and revocation flows of one provider.

    A login names the `resources` that it is for, and a refresh names one of those (RFC 8707).
    """

    def __init__(
        self,
        name: str,
        provider: Provider,
        resources: Sequence[str] = (),
        registration: dict[str, str] | None = None,
    ) -> None:
        self._name, self._provider = name, provider
        self._resources = list(resources) if provider.send_resource else []
        self.registration = registration or {"client_id": provider.client_id}
        """Who Tenure is to the provider. With no `client_id`, a login registers (RFC 7591)."""
        self._metadata: dict[str, Any] = {}

    def by_browser(self, prompt: LoginPrompt) -> Tokens:
        """The authorization code flow with PKCE, answered on a loopback port."""
        verifier = generate_token(64)
        with _Redirects(self._provider.redirect_port) as redirects:
            redirect_uri = f"http://127.0.0.1:{redirects.server_port}/callback"
            self._register("authorization_code", redirect_uris=[redirect_uri])
            with self._client() as client:
                client.redirect_uri = redirect_uri
                url, redirects.state = client.create_authorization_url(
                    self._endpoint("authorization"),
                    code_verifier=verifier,
                    scope=self._provider.scope,
                    resource=self._resources,
                )
                prompt(url, None)
                answer = redirects.wait()
                if "code" not in answer:
                    raise self._refused(answer.get("error", "no one logged in within five minutes"))
                if answer.get("iss", self._metadata["issuer"]) != self._metadata["issuer"]:
                    raise self._refused("another provider answered")
                proof = {"code": answer["code"], "code_verifier": verifier}
                return self._fetch(client, "authorization_code", resource=self._resources, **proof)

    def by_device(self, prompt: LoginPrompt) -> Tokens:
        self._register(_DEVICE_GRANT)
        with self._client() as client:
            form = {"client_id": client.client_id, "resource": self._resources}
            form |= {"scope": self._provider.scope} if self._provider.scope else {}
            url = self._endpoint("device_authorization")
            reply = client.request("POST", url, data=form, withhold_token=True)
            if "invalid_target" in reply.text and reply.is_client_error:
                raise self._refused("invalid_target")
            code = reply.raise_for_status().json()
            prompt(code["verification_uri"], code["user_code"])
            interval, deadline = code.get("interval", 5), time.monotonic() + code["expires_in"]
            # This flow may give no ID token, and a narrowed token may be no good for userinfo.
            narrowed_to = [] if "openid" in self._provider.scope.split() else self._resources
            proof = {"device_code": code["device_code"], "resource": narrowed_to}
            while time.monotonic() < deadline:
                time.sleep(interval)
                try:
                    return self._fetch(client, _DEVICE_GRANT, **proof)
                except AuthlibBaseError as error:
                    if error.error not in ("authorization_pending", "slow_down"):
                        raise
                    interval += 5 * (error.error == "slow_down")
        raise self._refused("the code expired")

    def subject(self, tokens: Tokens) -> str:
        with self._client():
            headers = {"Authorization": f"Bearer {tokens['access_token']}"}
            reply = httpx2.get(self._endpoint("userinfo"), headers=headers)
            if reply.is_client_error and "id_token" in tokens:  # The token is for other resources.
                return self._subject_in(tokens["id_token"])
            return str(reply.raise_for_status().json()["sub"])

    def refresh(self, refresh_token: str, scope: str | None, resource: str) -> Tokens:
        """New tokens, of which the access token is narrowed to one of the login's resources."""
        with self._client() as client:
            narrowing = {"resource": resource} if resource in self._resources else {}
            narrowing |= {"scope": scope} if scope else {}
            return dict(client.refresh_token(self._endpoint("token"), refresh_token, **narrowing))

    def revoke(self, refresh_token: str) -> None:
        with self._client() as client:
            url = self._endpoint("revocation")
            client.revoke_token(url, refresh_token, "refresh_token").raise_for_status()

    def _subject_in(self, id_token: str) -> str:
        """Its signature needs no check, since it came straight from the token endpoint."""
        _, payload, _ = id_token.split(".")
        claims = json.loads(urlsafe_b64decode(payload + "=="))
        audience = claims["aud"] if isinstance(claims["aud"], list) else [claims["aud"]]
        is_ours = self.registration["client_id"] in audience and time.time() < claims["exp"]
        if not is_ours or claims["iss"] != self._metadata["issuer"]:
            raise ValueError("its ID token is not for this login")
        return str(claims["sub"])

    def _fetch(self, client: Any, grant_type: str, **proof: Any) -> Tokens:
        return dict(client.fetch_token(self._endpoint("token"), grant_type=grant_type, **proof))

    def _register(self, grant_type: str, **about: list[str]) -> None:
        if self.registration["client_id"]:
            return
        asked = about | {
            "client_name": "Tenure",
            "application_type": "native",
            "grant_types": [grant_type, "refresh_token"],
            "token_endpoint_auth_method": "none",
        }
        asked |= {"scope": self._provider.scope} if self._provider.scope else {}
        with self._client():
            reply = httpx2.post(self._endpoint("registration"), json=asked, timeout=15)
            given = reply.raise_for_status().json()
            self.registration = {"client_id": given["client_id"]}
            if secret := given.get("client_secret"):
                method = given.get("token_endpoint_auth_method", "client_secret_basic")
                self.registration |= {"client_secret": secret, "method": method}

    def _endpoint(self, kind: str) -> str:
        issuer = self._provider.issuer.rstrip("/")
        if not self._metadata:
            metadata = _first_document(_metadata_urls(issuer))
            if metadata["issuer"].rstrip("/") != issuer:
                raise ValueError("it names another issuer")
            named = {f"{key}_endpoint": url for key, url in self._provider.endpoints.items()}
            self._metadata = metadata | named
        if f"{kind}_endpoint" not in self._metadata:
            raise UnsupportedCapability(
                f"{issuer} lists no {kind.replace('_', ' ')} endpoint.",
                "Register Tenure there as a public client, and give its id with --client-id."
                if kind == "registration"
                else f"If it has one, give it as endpoints.{kind} under [logins.{self._name}].",
            )
        return secure(self._metadata[f"{kind}_endpoint"])

    @contextmanager
    def _client(self) -> Iterator[Any]:
        method = self.registration.get("method", "none")
        try:
            with OAuth2Client(
                self.registration["client_id"],
                self.registration.get("client_secret"),
                token_endpoint_auth_method=method,
                revocation_endpoint_auth_method=method,
                code_challenge_method="S256",
                timeout=15,
            ) as client:
                yield client
        except AuthlibBaseError as error:
            raise self._refused(str(error.error)) from None
        except (httpx2.HTTPError, ValueError, KeyError) as error:
            raise DependencyUnavailable(
                f"The login provider {self._provider.issuer} gave no usable answer: {error}.",
                f"Check the settings of the login {self._name}, and the network.",
            ) from None

    def _refused(self, why: str) -> Unauthenticated:
        fix = f"Run `tenure login {self._name}`."
        if self._resources and why in ("invalid_target", "invalid_resource", "invalid_request"):
            fix = (
                "If the provider refuses the parameter `resource`, put `send_resource = false` in "
                "the login's table, or give add-mcp --no-resource."
            )
        return Unauthenticated(f"The login to {self._name} was refused: {why}.", fix)


def discover(url: str) -> dict[str, str] | None:
    """The `issuer`, `resource` and `scope` of a remote MCP server. None if it wants no login."""
    from mcp.client.auth import utils
    from mcp.shared.auth_utils import check_resource_allowed

    try:
        ping = {"jsonrpc": "2.0", "id": 0, "method": "ping"}
        accepted = {"Accept": "application/json, text/event-stream"}
        with httpx2.stream("POST", url, json=ping, headers=accepted, timeout=15) as reply:
            if reply.status_code != 401:
                return None
        named = utils.extract_resource_metadata_from_www_auth(reply)
        about = _first_document(utils.build_protected_resource_metadata_discovery_urls(named, url))
        # Or else one server could have you log in for another, and be handed that one's token.
        if not check_resource_allowed(url, about["resource"]):
            raise ValueError(f"its metadata is that of {about['resource']}")
        scope = utils.extract_scope_from_www_auth(reply)
        return {
            "issuer": secure(about["authorization_servers"][0]),
            "resource": about["resource"],
            "scope": scope or " ".join(about.get("scopes_supported") or ()),
        }
    except httpx2.TransportError as error:
        raise DependencyUnavailable(
            f"{shown(url)} cannot be reached ({error}).", "Check the address, and the network."
        ) from None
    except (ValueError, LookupError, TypeError) as error:
        raise Unauthenticated(
            f"{shown(url)} wants credentials, and offers no usable OAuth login ({error}).",
            "Give a key, as in --header 'Authorization=Bearer env:NAME'.",
        ) from None


def _metadata_urls(issuer: str) -> list[str]:
    """Where OpenID Connect and RFC 8414 put a provider's metadata."""
    parts = urlsplit(issuer)
    well_known = f"{parts.scheme}://{parts.netloc}/.well-known"
    return [
        f"{issuer}/.well-known/openid-configuration",
        f"{well_known}/oauth-authorization-server{parts.path}",
        f"{well_known}/openid-configuration{parts.path}",
    ]


def _first_document(urls: Iterable[str]) -> dict[str, Any]:
    for url in dict.fromkeys(urls):
        if (reply := httpx2.get(secure(url), follow_redirects=False, timeout=15)).is_success:
            with suppress(ValueError, TypeError):  # Some sites have a page for every address.
                return dict(reply.json())
    raise ValueError("it publishes no metadata")


class _Redirects(HTTPServer):
    """Takes the browser's one redirect. Any page can reach this port, so `state` must match."""

    timeout = 1

    def __init__(self, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Redirect)
        except OSError as error:
            raise DependencyUnavailable(
                f"The login cannot listen on port {port}: {error.strerror}.", "Free that port."
            ) from None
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
