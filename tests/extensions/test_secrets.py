"""References to secrets: the built-in kinds, and the example plugin for Vault."""

import json
import tomllib
from http.server import BaseHTTPRequestHandler

import pytest
from keyring import core
from keyring.backends.SecretService import Keyring

import tenure
from tenure.extensions.broker import editor_secrets
from tests.extensions.agents import bench_at
from tests.extensions.support import REPOSITORY, lines, serving, set_policy
from tests.extensions.test_admission import BANK, send
from tests.extensions.test_admission import keyring as keyring

PLUGIN = REPOSITORY / "examples" / "vault_plugin"


class Vault(BaseHTTPRequestHandler):
    def do_GET(self):
        is_there = self.path == "/v1/secret/data/bank" and self.headers["X-Vault-Token"] == "root"
        self.send_response(200 if is_there else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"data": {"data": {"key": "from-the-vault"}}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def vault(tmp_path, monkeypatch):
    """The example plugin, installed by its own entry points, and a mock of Vault's API."""
    project = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]
    (info := tmp_path / "site" / "tenure_vault-0.1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    target = project["entry-points"]["tenure.adapters"]["secrets"]
    (info / "entry_points.txt").write_text(f"[tenure.adapters]\nsecrets = {target}\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.syspath_prepend(PLUGIN)
    with serving(Vault) as server:
        monkeypatch.setenv("VAULT_ADDR", server.url)
        monkeypatch.setenv("VAULT_TOKEN", "root")
        yield


async def told(bench, home, log, reference):
    set_policy(home, f'{BANK}secret = "{reference}"')
    return await bench.call(*send(log, how="tell"))


async def test_a_plugin_adds_a_kind_and_the_built_in_ones_stay(home, kit, log, vault, monkeypatch):
    monkeypatch.setenv("BANK_KEY", "from-the-environment")
    async with bench_at(home) as bench:
        assert await told(bench, home, log, "vault:secret/bank#key") == "I hold [redacted]"
        await told(bench, home, log, "env:BANK_KEY")
        missing = await told(bench, home, log, "vault:secret/other#key")
        unknown = await told(bench, home, log, "admin:hunter-two")

    assert lines(log) == ["from-the-vault", "from-the-environment"]
    assert missing["code"] == unknown["code"] == "DEPENDENCY_UNAVAILABLE"
    assert "vault:secret/other#key cannot be read" in missing["message"]
    assert "of the kind admin:" in unknown["message"] and "hunter" not in unknown["message"]


async def test_the_setting_store_may_name_a_plugins_secret(home, vault):
    with pytest.raises(tenure.CannotStart, match="vault:secret/other#url cannot be read"):
        async with bench_at(home, store="vault:secret/other#url"):
            pass


async def test_a_secret_comes_from_the_keyring_unless_that_is_locked(
    bench,
    home,
    log,
    keyring,
    monkeypatch,
):
    monkeypatch.setattr(core, "_keyring_backend", Keyring())
    assert "keyring set bank me" in (await told(bench, home, log, "keyring:bank/me"))["message"]

    core.set_password("bank", "me", "from-the-keyring")
    await told(bench, home, log, "keyring:bank/me")
    keyring.lock()

    assert "is locked" in (await told(bench, home, log, "keyring:bank/me"))["message"]
    assert lines(log) == ["from-the-keyring"]


def test_an_editors_key_outlasts_a_restart_only_in_the_credential_store(home, monkeypatch):
    for store in "file", "keyring.backends.fail.Keyring":
        editor_secrets.keep(home, store, "notes", {"KEY": f"for {store}"})
        assert editor_secrets.reveal(home, store, "editor:notes/KEY") == f"for {store}"
    monkeypatch.setattr(editor_secrets, "_secrets", {})

    assert editor_secrets.reveal(home, "file", "editor:notes/KEY") == "for file"
    editor_secrets.forget(home, "file", "notes")
    with pytest.raises(tenure.DependencyUnavailable, match="Open the thread"):
        editor_secrets.reveal(home, "file", "editor:notes/KEY")
