"""Signed POSTs, in the form of the Standard Webhooks specification."""

from __future__ import annotations

import hmac
import time
from base64 import b64decode, b64encode
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from tenure.kernel.errors import CannotStart, DependencyUnavailable
from tenure.logs import register_secret

TIMEOUT = 10.0
KEY_BYTES_MIN = 16
_ENCODED = "whsec_"


class Webhook:
    """Posts to one URL. No error names that URL, whose path or query may be a credential."""

    def __init__(self, url: str, secret: str) -> None:
        self._url, self._key = _checked_url(url), _key(secret)
        self._opener = build_opener(_NoRedirects)

    def post(self, id: str, body: bytes) -> None:
        """Returns once the receiver has answered with a 2xx. It blocks."""
        now = int(time.time())
        signature = hmac.digest(self._key, f"{id}.{now}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "tenure",
            "webhook-id": id,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{b64encode(signature).decode()}",
        }
        try:
            self._opener.open(Request(self._url, body, headers), timeout=TIMEOUT).close()
        except HTTPError as error:
            error.close()
            problem = f"answered with status {error.code}"
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            problem = f"cannot be reached ({type(cause).__name__})"
        else:
            return
        raise DependencyUnavailable(f"The receiver at notify_url {problem}.")


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would be followed with a GET, whose 200 would pass for a delivery."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        fits = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        fits = False
    if not (fits and parts.username is None and all("!" <= each <= "~" for each in url)):
        raise CannotStart(
            "The setting 'notify_url' is not valid.",
            "Give an http:// or https:// URL in ASCII, with no space, user or password.",
        )
    return url


def _key(secret: str) -> bytes:
    register_secret(secret.removeprefix(_ENCODED))
    key = secret.encode(errors="surrogateescape")
    if secret.startswith(_ENCODED):
        try:
            key = b64decode(secret.removeprefix(_ENCODED) + "==")
        except ValueError:
            key = b""
    if len(key) < KEY_BYTES_MIN:
        raise CannotStart(
            f"The setting 'notify_url' needs a 'notify_secret' of at least {KEY_BYTES_MIN} bytes.",
            f'Make one with: echo "{_ENCODED}$(openssl rand -base64 32)"',
        )
    return key
