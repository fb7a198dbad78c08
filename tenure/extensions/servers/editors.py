"""Which of the MCP servers that editors have given belong to which session."""

from pathlib import Path

from tenure.extensions.files import read_json, write_json
from tenure.kernel.identity import digest


def give(home: Path, tenant: str, session_id: str, extensions: list[str]) -> None:
    """Makes these the session's servers, in place of any that it had."""
    if extensions:
        write_json(_file(home, tenant, session_id), extensions)
    else:
        _file(home, tenant, session_id).unlink(missing_ok=True)


def given_to(home: Path, tenant: str, session_id: str) -> list[str]:
    """The extensions that stand for the session's servers. Its sub-agents have the same."""
    return list(read_json(_file(home, tenant, session_id.partition("/")[0]), []))


def _file(home: Path, tenant: str, session_id: str) -> Path:
    return home / "extensions" / "editors" / digest([tenant, session_id])
