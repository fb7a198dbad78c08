"""Updates, keys, and the grants in the store, through the commands that an operator types."""

import asyncio
import json
import shutil
import subprocess
from contextlib import closing
from itertools import pairwise

import apsw
import pytest
from click.testing import CliRunner

from tenure.cli.main import tenure
from tenure.extensions.install import signing
from tenure.extensions.install.catalogue import version_key
from tenure.extensions.install.installer import Installer
from tenure.extensions.manifest import MANIFEST
from tenure.extensions.profile import ExtensionProfile
from tenure.host.endpoint import find_endpoint
from tenure.host.host import Host
from tenure.host.settings import Settings
from tenure.kernel.errors import TenureError
from tests.extensions.agents import Bench, bench_at, caller
from tests.extensions.support import current, edit, ext, hello, printed, set_policy, signed_archive
from tests.support.servers import program

GREET = "hello.greet", {"name": "Ada"}
EVERYONE = '[[allow]]\nsubject = "*"\ncommand = "hello.*"\n'


@pytest.fixture
def folder(home, tmp_path):
    """`hello`, with a second command, installed and not allowed."""
    add_to(hello(tmp_path / "hello", "1"), "[commands.wipe]")
    ext(home, "install", tmp_path / "hello")
    return tmp_path / "hello"


def add_to(folder, text):
    with open(folder / MANIFEST, "a") as manifest:
        manifest.write(f"\n{text}\n")


def allowed(home, name="hello"):
    answers = map(json.loads, ext(home, "explain", name, "--json").splitlines())
    return {each["command"].partition(".")[2] for each in answers if each["decision"] == "allow"}


def changes(home):
    records = map(json.loads, printed(home, "audit", "--json").splitlines())
    return [(each["operation"], each["command"]) for each in records if each["stage"] == "change"]


@pytest.mark.parametrize("by", ["allow", "policy"])
def test_what_an_update_adds_is_shown_and_waits_for_allow(home, folder, by):
    how = ["--by-policy"] if by == "policy" else []
    set_policy(home, EVERYONE) if how else ext(home, "allow", "hello")
    edit(folder / MANIFEST, "[commands.wipe]", '[commands.wipe]\nkind = "read"')
    add_to(folder, "[commands.pay]\n[sandbox]\nnetwork = true")

    said = ext(home, "update", "hello")

    assert "adds pay (effect)" in said and "wipe changes: effect -> read" in said
    assert "`tenure ext allow hello`: hello.wipe, hello.pay, --network" in said
    assert allowed(home) == {"greet"}
    ext(home, "allow", "hello", "pay", *how)
    assert allowed(home) == {"greet", "pay"}
    assert "new since an update: wipe (read)" in ext(home, "allow", "hello", *how)
    assert allowed(home) == {"greet", "pay", "wipe"}
    ext(home, "rollback", "hello")
    assert allowed(home) == {"greet", "wipe"}


def test_allowing_an_extension_lifts_no_revocation_of_its_commands(home, folder):
    set_policy(home, EVERYONE)
    ext(home, "revoke", "hello", "wipe")
    ext(home, "revoke", "hello")

    for how in [], ["--by-policy"]:
        assert "hello.wipe stays revoked" in ext(home, "allow", "hello", *how)
        assert allowed(home) == {"greet"}
    ext(home, "allow", "hello.wipe")
    assert allowed(home) == {"greet", "wipe"}


def test_doctor_names_a_rule_that_matches_nothing(home, folder):
    set_policy(home, EVERYONE + '[[deny]]\ncommand = ["hello.wype", "hello.greet", "effect:any"]')

    (sentence,) = json.loads(printed(home, "doctor", "--json"))["unmatched_rules"]

    assert "Deny rule 1" in sentence and "'hello.wype'" in sentence and "'hello.wipe'" in sentence
    assert sentence in printed(home, "doctor")
    set_policy(home, "[[deny]]\ncomand = 1")
    found = CliRunner().invoke(tenure, ["doctor", "--home", str(home)])
    assert found.exit_code == 1 and ". Correct policy.toml." in found.stdout


async def test_audit_and_doctor_say_the_same_by_url(home, folder, tmp_path):
    set_policy(home, '[[deny]]\ncommand = "hello.wype"')
    ext(home, "revoke", "hello")
    tokens = [
        printed(home, "token", "create", "--role", role, *more).split()[0]
        for role, more in {"operator": ["--all-tenants"], "reader": []}.items()
    ]
    async with bench_at(home, listen="127.0.0.1:0"):

        async def asked(command, token):
            way = "--url", find_endpoint(home).url, "--token", token, "--json"
            said = await asyncio.to_thread(printed, tmp_path / "elsewhere", command, *way)
            return [*map(json.loads, said.splitlines())]

        changes = await asked("audit", tokens[0])
        assert [change["operation"] for change in changes] == ["install", "revoke"]
        assert await asked("audit", tokens[1]) == []
        (report,) = await asked("doctor", tokens[0])
        assert "'hello.wype'" in report["unmatched_rules"][0]


@pytest.mark.parametrize("damage", ["UPDATE access_log SET body = ?", "DELETE FROM access_log"])
def test_verify_finds_a_lost_revocation_and_a_repair_lifts_none(home, folder, tmp_path, damage):
    set_policy(home, EVERYONE)
    ext(home, "revoke", "hello", "wipe")
    ext(home, "revoke", "effect:other")
    with closing(apsw.Connection(str(home / "tenure.db"))) as database:
        body = database.execute("SELECT body FROM access_log WHERE seq = 2").get
        changed = [body.replace(b"wipe", b"wipf")] * damage.count("?")
        database.execute(f"{damage} WHERE seq = 2", changed)
    printed(home, "export", tmp_path / "all.jsonl")
    printed(copy := tmp_path / "copy", "import", tmp_path / "all.jsonl")

    for each in home, copy:
        found = CliRunner().invoke(tenure, ["verify", "--home", str(each)])
        assert found.exit_code == 1 and "Entry 2 of the access log" in found.stdout
    assert "every extension is revoked" in printed(home, "verify", "--repair")

    assert "Problems: 0" in printed(home, "verify") and allowed(home) == set()
    ext(home, "allow", "hello")
    assert "greet" in allowed(home) and "repair" in printed(home, "audit")


async def test_an_edited_file_stops_the_extension_until_it_is_restored(home, folder):
    ext(home, "allow", "hello")
    installed = ExtensionProfile(home / "extensions").folder(current(home)["hello"].digest)
    async with bench_at(home) as bench:
        assert await bench.call(*GREET) == "Hello, Ada!"
        (installed / "main.py").chmod(0o644)
        edit(installed / "main.py", "Hello", "Howdy")
        (installed / "json.py").touch()

        refusal = await bench.call(*GREET)

        assert refusal["outcome"] == "rejected"
        assert "json.py is new, main.py is changed" in refusal["message"]
        with pytest.raises(TenureError, match="Delete that folder"):
            Installer(home).update("hello")
        shutil.rmtree(installed)
        ext(home, "update", "hello")
        assert await bench.call(*GREET) == "Hello, Ada!"


async def test_a_forgotten_key_stops_it_and_a_rotated_one_keeps_its_grants(home, tmp_path, key):
    archive, new_key = tmp_path / "hello.tar.gz", tmp_path / "new.pem"
    ext(home, "install", signed_archive(hello(tmp_path / "hello", "1"), key, archive))
    ext(home, "allow", "hello")
    signing.create_key(new_key)
    signed_archive(hello(tmp_path / "hello", "2", "Ahoy"), new_key, archive)
    public = signing.sign(tmp_path / "hello", new_key)
    async with bench_at(home) as bench:
        ext(home, "trust", "acme", "--forget")
        assert "does not trust" in (await bench.call(*GREET))["message"]
        ext(home, "trust", "stranger", public)
        with pytest.raises(TenureError, match="same name as the old one"):
            Installer(home).update("hello")

        ext(home, "trust", "acme", public)
        ext(home, "update", "hello")

        assert await bench.call(*GREET) == "Ahoy, Ada!"
        with pytest.raises(TenureError, match="does not trust"):
            Installer(home).rolled_back(current(home), None, "hello")


@pytest.mark.parametrize("workers", [0, 1])
async def test_a_revocation_reaches_every_host_of_a_store(
    workers, tmp_path, postgres_url, monkeypatch
):
    monkeypatch.setenv("TENURE_STORE", postgres_url)
    for name in "here", "there":
        Installer(tmp_path / name).install(str(hello(tmp_path / "hello")))
    ext(tmp_path / "here", "allow", "hello")
    app = "tests.extensions.agents:caller"
    async with bench_at(tmp_path / "there", app, workers=workers) as bench:
        assert await bench.call(*GREET) == "Hello, Ada!"
        ext(tmp_path / "here", "revoke", "hello")
        assert "revoked" in (await bench.call(*GREET))["message"]


def test_grants_are_in_backups_and_an_old_export_lifts_no_revocation(home, folder, tmp_path):
    ext(home, "allow", "hello")
    printed(home, "export", tmp_path / "old.jsonl")
    ext(home, "revoke", "hello", "wipe")
    printed(home, "backup", restored := tmp_path / "backup")
    ext(restored, "install", folder)
    assert allowed(restored) == {"greet"}

    ext(other := tmp_path / "other", "install", folder)
    ext(other, "revoke", "hello")
    for _ in range(2):
        printed(other, "import", tmp_path / "old.jsonl")
    assert allowed(other) == set() and changes(other).count(("allow", "hello")) == 1


def test_a_homes_file_of_grants_moves_into_the_store(home, folder):
    grant = {"operations": ["build", "run"], "resources": [], "publisher": None}
    entries = {"hello": grant, "hello.wipe": "revoked"}
    (file := home / "extensions/grants.json").write_text(json.dumps({"entries": entries}))
    assert allowed(home) == {"greet"} and file.exists(), "a command that reads moves nothing"

    ext(home, "revoke", "effect:refund")

    assert allowed(home) == {"greet"} and not file.exists()


async def test_the_audit_trail_has_every_change(home, folder):
    ext(home, "trust", "acme", f"ed25519:{'a' * 64}")
    ext(home, "allow", "hello", "--no-sandbox")
    async with bench_at(home) as bench:
        for policy in EVERYONE, EVERYONE + "# The same rules.", '[[deny]]\ncommand = "*"':
            set_policy(home, policy)
            await bench.call(*GREET)
    ext(home, "revoke", "hello")
    ext(home, "trust", "acme", "--forget")
    ext(home, "remove", "hello")

    assert changes(home) == [
        ("install", "hello"),
        ("trust", "acme"),
        ("allow", "hello"),
        *[("policy", "policy.toml")] * 2,
        ("revoke", "hello"),
        ("distrust", "acme"),
        ("withdraw", "hello"),
        ("remove", "hello"),
    ]
    assert "--no-sandbox" in printed(home, "audit")


async def test_data_goes_with_its_tenant_and_never_to_a_namesake(home, folder):
    set_policy(home, EVERYONE)
    async with Host({"caller": caller}, Settings(home=home)) as host:
        for tenant in "default", "acme":
            await Bench(host.runtime().tenant(tenant)).call(*GREET)
        assert {path.name for path in home.glob("extensions/data/hello/*")} == {"default", "acme"}
        await host.runtime().delete_tenant("acme")
    ext(home, "remove", "hello")

    (kept,) = home.glob("extensions/data/*/*")
    assert kept.name == "default" and kept.parent.name.startswith("hello.removed")


def test_pack_warns_of_a_stale_signature(folder, key, tmp_path):
    signing.sign(folder, key)
    pack = ["ext", "pack", str(folder), "-o", str(tmp_path / "hello.tar.gz")]
    assert not CliRunner().invoke(tenure, pack).stderr
    edit(folder / "main.py", "Hello", "Howdy")
    said = CliRunner().invoke(tenure, pack).stderr
    assert "sign it again" in said and "main.py is changed" in said


def test_one_extension_is_rolled_back_and_the_change_is_told(home, folder, tmp_path):
    ext(home, "update", "hello", hello(folder, "2"))
    ext(home, "install", hello(tmp_path / "other"))

    assert ext(home, "rollback", "--dry-run") == "other: 0.1.0 is removed\n"
    said = ext(home, "rollback", "hello")

    assert "hello: 2 -> 1" in said and "adds wipe" in said
    assert current(home)["hello"].version == "1" and "other" in current(home).extensions
    with pytest.raises(TenureError, match="No earlier release"):
        Installer(home).rollback(name="other")


def test_a_version_may_be_a_prerelease(home, folder):
    versions = ["1.1.0-2", "1.1.0-alpha", "1.1.0-rc1", "1.1.0rc2", "1.1.0-rc.10", "1.1+b7", "1.1.1"]
    assert all(version_key(one) < version_key(later) for one, later in pairwise(versions))
    ext(home, "update", "hello", hello(folder, "1.1.0-rc1"))
    ext(home, "update", "hello", hello(folder, "1.1.0"))
    with pytest.raises(TenureError, match="older"):
        Installer(home).update("hello", str(hello(folder, "1.1.0-rc2")))


def test_git_leaves_out_the_links_that_an_archive_would_and_names_unsigned_files(
    home, tmp_path, key
):
    (hello(folder := tmp_path / "hello") / "node_modules/.bin").mkdir(parents=True)
    (folder / "node_modules/.bin/tool").symlink_to("../../main.py")
    signing.sign(folder, key)

    def install_from_git():
        git = [program("git"), "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.com"]
        for words in ["init", "-q"], ["add", "-A"], ["commit", "-qm", "Release"]:
            subprocess.run([*git, *words], check=True)
        return Installer(home).install(f"git+file://{folder}")

    assert install_from_git()["hello"].publisher
    edit(folder / "main.py", "Hello", "Howdy")
    (folder / "extra.txt").touch()
    with pytest.raises(TenureError, match=r"signed: extra\.txt is new, main\.py is changed"):
        install_from_git()
