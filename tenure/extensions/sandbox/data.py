"""The data folders in a home: one for each extension and tenant, which lasts through updates."""

import shutil
import time
from pathlib import Path
from urllib.parse import quote

from tenure.kernel.identity import digest

_NAME_MAX = 200


def data_folder(home: Path, extension: str, tenant: str) -> Path:
    return _root(home) / extension / _folder_name(tenant)


def set_data_aside(home: Path, extension: str) -> Path | None:
    """Renames an extension's data, which must not pass to another of its name, and says to what."""
    if not (folder := _root(home) / extension).exists():
        return None
    return folder.rename(folder.with_name(f"{extension}.removed-{time.time_ns()}"))


def erase_data(home: Path, tenant: str) -> None:
    for extension in _root(home).glob("*"):
        shutil.rmtree(extension / _folder_name(tenant), ignore_errors=True)


def _root(home: Path) -> Path:
    return home / "extensions" / "data"


def _folder_name(tenant: str) -> str:
    name = quote(tenant, safe="").replace(".", "%2E")
    return name if len(name) <= _NAME_MAX else f"%%{digest(tenant)}"
