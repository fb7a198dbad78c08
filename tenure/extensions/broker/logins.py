"""Who is logged in, and the short-lived tokens that their logins yield.

`logins.json` says who and until when, and holds no secret. Tokens are in the credential store
under the login's own id, so those of an ended login can never pass for a later one's.
"""

from __future__ import annotations

import json
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tenure.extensions.broker.credentials import CredentialStore
from tenure.extensions.broker.policy import AccessPolicy, Provider, Resource
from tenure.extensions.files import locked, read_json, write_json
from tenure.extensions.server_settings import ServerSettings
from tenure.kernel.errors import TenureError, Unauthenticated

if TYPE_CHECKING:
    from tenure.extensions.broker.oauth import LoginPrompt, OAuth, Tokens

_MARGIN_SECONDS = 30
_SERVER = "mcp:"
"""Begins the name of a login to an MCP server. No login of the policy can have such a name."""
_SERVER_LOGIN_SECONDS = 30 * 86_400.0


class Login(NamedTuple):
    id: str
    subject: str
    issuer: str
    expires_at: float


class Logins:
    """Logs the local user in and out, and gets access tokens and stored secrets. It blocks."""

    def __init__(self, home: Path, policy: AccessPolicy, *, interactive: bool = False) -> None:
        self._file = home / "extensions" / "logins.json"
        self._lock = self._file.with_suffix(".lock")
        self._policy = policy
        self._home, self._interactive = home, interactive

    def current(self) -> dict[str, Login]:
        providers = self._policy.logins
        return {
            name: login
            for name, login in (self._stored() if providers else {}).items()
            if name in providers
            and login.issuer == providers[name].issuer
            and time.time() < login.expires_at
        }

    def names(self) -> list[str]:
        """The names of all stored logins, expired ones included."""
        return list(self._stored())

    def log_in(self, name: str, prompt: LoginPrompt, *, device: bool) -> Login:
        self._store.get("probe")  # fail before the person has done their part
        provider, resources = self._policy.logins[name], self._resources(name)
        oauth = self._oauth(name, {})
        tokens = oauth.by_device(prompt) if device else oauth.by_browser(prompt)
        is_servers = name.startswith(_SERVER)  # It gives access, and proves no one's identity.
        subject = name if is_servers else f"{name}:{oauth.subject(tokens)}"
        expires_at = time.time() + provider.lifetime
        if "refresh_token" not in tokens:
            expires_at = min(expires_at, tokens.get("expires_at", expires_at))
        login = Login(uuid.uuid4().hex, subject, provider.issuer, expires_at)
        kept = {
            "refresh": tokens.get("refresh_token"),
            "access": {
                f"{resources[0]} None" if is_servers else "": _access(
                    tokens, None if "refresh_token" in tokens else expires_at
                )
            },
            "resources": resources if provider.send_resource else None,
            "registration": oauth.registration if not provider.client_id else None,
        }
        with locked(self._lock):
            stored = self._stored()
            self._store.put(f"login/{login.id}", json.dumps(kept))
            write_json(self._file, stored | {name: login})
        if name in stored:
            self._store.delete(f"login/{stored[name].id}")
        return login

    def log_out(self, name: str) -> str | None:
        """Ends the login, then destroys its tokens. Returns the error from that, if any."""
        with locked(self._lock):
            stored = self._stored()
            if (login := stored.pop(name, None)) is None:
                return None
            write_json(self._file, stored)
        try:
            kept = json.loads(self._store.get(f"login/{login.id}") or "{}")
            self._store.delete(f"login/{login.id}")
            provider = self._policy.logins.get(name)
            if kept.get("refresh") and provider and provider.issuer == login.issuer:
                self._oauth(name, kept).revoke(kept["refresh"])
        except TenureError as error:
            return error.message
        return None

    def store_secret(self, resource: str, secret: str | None) -> None:
        if secret is None:
            self._store.delete(f"secret/{resource}")
        else:
            self._store.put(f"secret/{resource}", secret)

    def credential(self, name: str, resource: Resource) -> str:
        """The access token or secret for an admitted call. It is never a refresh token."""
        if resource.login:
            # One refresh at a time: a provider may end a login whose refresh token is used twice.
            with locked(self._file.with_name(f"refresh-{resource.login}.lock")):
                return self._access_token(resource.login, resource)
        if (secret := self._store.get(f"secret/{name}")) is None:
            raise Unauthenticated(f"No secret is stored for {name}.", f"Run `tenure login {name}`.")
        return secret

    def _access_token(self, name: str, resource: Resource) -> str:
        login = self.current().get(name)
        kept = json.loads((login and self._store.get(f"login/{login.id}")) or "null")
        if login is None or kept is None:
            raise login_required(name)
        if kept.get("resources") is not None and resource.url not in kept["resources"]:
            raise Unauthenticated(
                f"The login to {name} was not made for {resource.url}.",
                f"Run `tenure login {name}`.",
            )
        audience = f"{resource.url} {resource.scope}"
        if not kept["refresh"] and not resource.scope and "" in kept["access"]:
            audience = ""  # the provider cannot narrow the login's own token, and none was asked
        token, expires_at = kept["access"].get(audience, ("", 0))
        if time.time() < expires_at - _MARGIN_SECONDS:
            return str(token)
        if not kept["refresh"]:
            raise login_required(name)
        oauth = self._oauth(name, kept)
        tokens = oauth.refresh(kept["refresh"], resource.scope, resource.url)
        kept["refresh"] = tokens.get("refresh_token", kept["refresh"])
        kept["access"] = {key: pair for key, pair in kept["access"].items() if key}
        kept["access"][audience] = _access(tokens)
        with locked(self._lock):
            if self.current().get(name) == login:
                self._store.put(f"login/{login.id}", json.dumps(kept))
                return str(tokens["access_token"])
        with suppress(TenureError):  # The login ended meanwhile, so these belong to no one.
            oauth.revoke(kept["refresh"])
        raise login_required(name)

    @property
    def _store(self) -> CredentialStore:
        store = self._policy.credentials.store
        return CredentialStore(self._home, store, interactive=self._interactive)

    def _stored(self) -> dict[str, Login]:
        return {name: Login(*fields) for name, fields in read_json(self._file, {}).items()}

    def _resources(self, name: str) -> list[str]:
        return sorted({each.url for each in self._policy.resources.values() if each.login == name})

    def _oauth(self, name: str, kept: dict[str, Any]) -> OAuth:
        from tenure.extensions.broker.oauth import OAuth

        provider = self._policy.logins[name]
        return OAuth(name, provider, self._resources(name), kept.get("registration"))


def server_login(extension: str) -> str:
    return _SERVER + extension


def with_server(policy: AccessPolicy, extension: str, settings: ServerSettings) -> AccessPolicy:
    """The policy with a login and a resource for a remote MCP server, if that uses OAuth."""
    if settings.oauth is None:
        return policy
    name, terms = server_login(extension), settings.oauth.model_dump()
    resource = Resource.model_construct(url=terms.pop("resource"), login=name)
    logins = policy.logins | {name: Provider(**terms, lifetime=_SERVER_LOGIN_SECONDS)}
    resources = policy.resources | {name: resource}
    return policy.model_copy(update={"logins": logins, "resources": resources})


def server_token(
    home: Path, policy: AccessPolicy, extension: str, settings: ServerSettings
) -> tuple[str, str]:
    """The id of the login to a remote MCP server, and an access token from it."""
    name, policy = server_login(extension), with_server(policy, extension, settings)
    logins = Logins(home, policy)
    if (login := logins.current().get(name)) is None:
        raise login_required(name)
    return login.id, logins.credential(name, policy.resources[name])


def login_required(name: str) -> Unauthenticated:
    return Unauthenticated(f"This needs a login to {name}.", f"Run `tenure login {name}`.")


def _access(tokens: Tokens, lasts_until: float | None = None) -> tuple[str, float]:
    return tokens["access_token"], tokens.get("expires_at") or lasts_until or time.time() + 300
