"""`oci://REGISTRY/NAME:TAG`: an artifact whose one layer is the packed release."""

import io
import json
import re
from pathlib import Path
from typing import Any

import requests
from oras.auth import AuthenticationException  # type: ignore[import-untyped]
from oras.provider import Registry  # type: ignore[import-untyped]
from requests.adapters import HTTPAdapter

from tenure.extensions.install.download import TIMEOUT, Download, Progress, failed
from tenure.extensions.install.release import refusal
from tenure.extensions.urls import is_loopback

_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"


class _Registry(Registry):  # type: ignore[misc]
    # oras would retry for over two minutes before it reports a registry that is down.
    do_request = Registry.do_request.__wrapped__


class _WithTimeout(HTTPAdapter):
    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> Any:
        options["timeout"] = TIMEOUT
        return super().send(request, *args, **options)


def pull(source: str, archive: Path, progress: Progress | None) -> None:
    """oras finds and authenticates; it checks no digest, so both are checked here."""
    registry = _Registry(insecure=is_loopback(source))  # as Docker does
    registry.session.mount(f"{registry.prefix}://", _WithTimeout())

    def fetch(path: str, download: Download, digest: str | None) -> None:
        url = f"{registry.prefix}://{path}"
        with registry.do_request(url, headers={"Accept": _MANIFEST_TYPE}, stream=True) as response:
            if response.status_code != 200:
                raise failed(source, f"the registry answered {response.status_code}")
            download.total = int(response.headers.get("Content-Length", 0)) or None
            for chunk in response.iter_content(1 << 16):
                download.write(chunk)
        if digest and download.digest != digest:
            raise refusal(f"the registry sent {download.digest} when asked for {digest}")

    try:
        container = registry.get_container(source.removeprefix("oci://"))
        registry.auth.load_configs(container)
        manifest = io.BytesIO()
        fetch(container.manifest_url(), Download(manifest, None, 1 << 20), container.digest)
        layer = _only_layer(manifest.getvalue())
        with archive.open("wb") as file:
            fetch(container.get_blob_url(layer), Download(file, progress), layer)
    except (requests.RequestException, AuthenticationException, ValueError) as error:
        raise failed(source, error) from None


def _only_layer(manifest: bytes) -> str:
    match json.loads(manifest):
        case {"layers": [{"digest": str(digest)}]} if re.fullmatch(r"sha256:\w{64}", digest):
            return digest
    raise refusal("the artifact must have exactly one layer, the packed archive")
