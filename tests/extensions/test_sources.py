"""Installs from a real HTTPS server, a real OCI registry and a real Git repository."""

import io
import json
import subprocess
import tarfile

import oras.client
import pytest

from tenure.extensions.install import catalogue, release, signing
from tenure.extensions.install.installer import Installer
from tenure.extensions.listing import SIGNATURE
from tenure.kernel.errors import (
    Conflict,
    DependencyUnavailable,
    InvalidArgument,
    NotFound,
    PermissionDenied,
)
from tests.extensions.support import (
    current,
    edit,
    hello,
    is_listening,
    running,
    set_policy,
    signed_archive,
)
from tests.support.servers import free_port, program
from tests.support.waiting import until


@pytest.fixture
def folder(tmp_path):
    return hello(tmp_path / "hello")


@pytest.fixture
def untouched(home, tmp_path):
    """Checks, after the test, that the revision it began with is still current and whole."""
    before = Installer(home).install(str(hello(tmp_path / "first")))
    yield
    assert current(home) == before
    assert len(list(home.glob("extensions/releases/*"))) == 1
    assert not list(home.glob("extensions/staging/*"))


@pytest.fixture
def registry(tmp_path):
    port, config = free_port(), tmp_path / "registry.yml"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    http = {"addr": f"127.0.0.1:{port}"}
    config.write_text(json.dumps({"version": 0.1, "storage": storage, "http": http}))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with running([program("docker-registry"), "serve", config], **quiet):
        until(lambda: is_listening(port))
        yield f"127.0.0.1:{port}"


def push(archive, target):
    client = oras.client.OrasClient(insecure=True)
    reply = client.push(target=target, files=[str(archive)], disable_path_validation=True)
    return reply.headers["Docker-Content-Digest"]


def git(repository, *args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    command = [program("git"), "-C", repository, *identity, *args]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(repository):
    git(repository, "init", "-q", "-b", "main")
    git(repository, "add", "-A")
    git(repository, "commit", "-q", "-m", "Release")
    return git(repository, "rev-parse", "HEAD")


@pytest.fixture
def git_server(tmp_path):
    port = free_port()
    daemon = f"{git(tmp_path, '--exec-path')}/git-daemon"
    options = ["--export-all", f"--base-path={tmp_path}", "--listen=127.0.0.1", f"--port={port}"]
    with running([daemon, *options], stderr=subprocess.DEVNULL):
        until(lambda: is_listening(port))
        yield f"git+git://127.0.0.1:{port}"


def test_every_source_yields_the_same_release(home, folder, key, site, registry, git_server):
    archive = signed_archive(folder, key, site.folder / "hello.tar.gz")
    manifest_digest = push(archive, f"{registry}/tools/hello:1")
    commit_id = commit(folder)
    git(folder, "tag", "-a", "v1", "-m", "One")

    for source in (
        f"{site.url}/hello.tar.gz",
        f"oci://{registry}/tools/hello:1",
        f"oci://{registry}/tools/hello@{manifest_digest}",
        f"{git_server}/hello",
        f"{git_server}/hello@v1",
        f"{git_server}/hello@{commit_id}",
        f"git+file://{folder}@main",
        str(archive),
        str(folder),
    ):
        seen = []
        revision = Installer(home, progress=lambda *step, seen=seen: seen.append(step)).install(
            source
        )
        assert revision["hello"].digest == release.digest_of(folder), source
        assert bool(seen) == ("://" in source)
        Installer(home).remove("hello")


def test_installing_runs_no_build_script_hook_or_filter(
    home, tmp_path, key, git_server, monkeypatch
):
    ran, repository = tmp_path / "ran", tmp_path / "repository"
    folder = hello(repository / "tools" / "hello")
    for name in ("setup.py", "sitecustomize.py", "main.py"):
        (folder / name).write_text(f"open({str(ran)!r}, 'w')\n")
    signing.sign(folder, key)
    (repository / ".gitattributes").write_text("* filter=planted\n")
    commit(repository)
    for hooks in (tmp_path / "hooks", repository / ".git" / "hooks"):
        hooks.mkdir(exist_ok=True)
        (hooks / "post-checkout").write_text(f"#!/bin/sh\ntouch {ran}\n")
        (hooks / "post-checkout").chmod(0o755)
    (tmp_path / "gitconfig").write_text(
        f'[core]\nhooksPath = {tmp_path}/hooks\n[filter "planted"]\nsmudge = "touch {ran}; cat"\n'
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))

    Installer(home).install(f"{git_server}/repository#tools/hello")

    assert "hello" in current(home).extensions
    assert not ran.exists()
    git(tmp_path, "clone", "-q", repository, tmp_path / "clone")
    assert ran.exists(), "a plain clone does run what was planted"


def test_a_registry_that_serves_other_bytes_is_caught(
    home, tmp_path, folder, key, registry, untouched
):
    archive = signed_archive(folder, key, tmp_path / "hello.tar.gz")
    push(archive, f"{registry}/hello:1")
    (blob,) = (
        p for p in tmp_path.glob("registry/**/data") if p.read_bytes() == archive.read_bytes()
    )
    blob.write_bytes(archive.read_bytes()[:-1] + b"!")

    with pytest.raises(InvalidArgument, match="the registry sent sha256:"):
        Installer(home).install(f"oci://{registry}/hello:1")
    with pytest.raises(DependencyUnavailable, match="answered 404"):
        Installer(home).install(f"oci://{registry}/hello:2")


def test_a_missing_git_ref_folder_or_repository_is_named(home, folder, git_server, untouched):
    (folder / "link").symlink_to("main.py")
    commit(folder)
    for source, error, words in [
        ("hello@nope", NotFound, "no branch or tag 'nope'"),
        ("hello#nope", NotFound, "no folder 'nope'"),
        ("hello#main.py", NotFound, "no folder"),
        ("nope", DependencyUnavailable, "Could not download"),
        ("hello", InvalidArgument, "is a link"),
    ]:
        with pytest.raises(error, match=words):
            Installer(home).install(f"{git_server}/{source}")


@pytest.mark.parametrize("scheme", ["https", "oci", "git+git", "git+https"])
def test_a_source_that_is_down_changes_nothing(home, scheme, untouched):
    with pytest.raises(DependencyUnavailable, match="Could not download"):
        Installer(home).install(f"{scheme}://127.0.0.1:{free_port()}/hello")


def test_a_download_that_breaks_off_changes_nothing(home, site, untouched):
    def break_off(request):
        request.answered = True
        request.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 1000\r\n\r\nabc")

    site.before = break_off
    with pytest.raises(DependencyUnavailable) as caught:
        Installer(home).install(f"{site.url}/hello.tar.gz?token=hunter2")
    assert "hunter2" not in str(caught.value)


def test_an_unknown_certificate_is_refused(home, site, monkeypatch, untouched):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(DependencyUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        Installer(home).install(f"{site.url}/hello.tar.gz")


def test_only_the_files_that_a_trusted_publisher_signed_are_taken(
    home, tmp_path, folder, key, untouched
):
    archive = tmp_path / "hello.tar.gz"

    def refused(error, words, **options):
        release.pack(folder, archive)
        with pytest.raises(error, match=words):
            Installer(home).install(str(archive), **options)

    refused(PermissionDenied, "not signed")
    signing.create_key(tmp_path / "stranger.pem")
    signing.sign(folder, tmp_path / "stranger.pem")
    refused(PermissionDenied, "does not trust")
    signing.sign(folder, key)
    refused(InvalidArgument, "its digest is", digest="sha256:" + "0" * 64)
    (folder / "main.py").chmod(0o755)
    refused(InvalidArgument, "not the ones that were signed")
    (folder / "main.py").chmod(0o644)
    edit(folder / "main.py", "Hello", "Gotcha")
    refused(InvalidArgument, "not the ones that were signed")
    (folder / SIGNATURE).write_text("[]")
    refused(InvalidArgument, "damaged")


def member(name, type=tarfile.REGTYPE, size=0, linkname=""):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.linkname = type, size, linkname
    return info


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([member("../../../../../escaped")], "outside its folder"),
        ([member("{tmp}/escaped")], "outside its folder"),
        ([member("a", tarfile.SYMTYPE, linkname=".."), member("a/escaped")], "is a link"),
        ([member("a", tarfile.LNKTYPE, linkname="../b")], "is a link"),
        ([member("a", tarfile.FIFOTYPE)], "is a link or a device"),
        ([member("a"), member("a")], "twice"),
        ([member("a"), member("a/b")], "twice"),
        ([member("a", size=3 << 20)], "larger than 2 MiB"),
        ([member(".skipped", size=3 << 20), member("a")], "larger than 2 MiB"),
        ([member(str(n)) for n in range(11)], "more than 10 files"),
    ],
)
def test_an_archive_stays_inside_its_folder_and_limits(
    home, tmp_path, monkeypatch, members, words, untouched
):
    monkeypatch.setattr(release, "MAX_BYTES", 2 << 20)
    monkeypatch.setattr(release, "MAX_FILES", 10)
    with tarfile.open(tmp_path / "bad.tar.gz", "w:gz") as tar:
        for info in members:
            named = info.replace(name=info.name.format(tmp=tmp_path))
            tar.addfile(named, io.BytesIO(bytes(info.size)))

    with pytest.raises(InvalidArgument, match=words):
        Installer(home).install(str(tmp_path / "bad.tar.gz"))

    assert not list(tmp_path.rglob("escaped"))


def test_a_download_past_the_limit_is_refused_at_once(home, site, untouched):
    with (site.folder / "big.tar.gz").open("wb") as file:
        file.truncate(release.MAX_BYTES + 1)
    with pytest.raises(InvalidArgument, match="larger than 256 MiB"):
        Installer(home).install(f"{site.url}/big.tar.gz")


def test_a_pack_leaves_out_hidden_files_and_refuses_the_signing_key(tmp_path, folder):
    clean = release.digest_of(folder)
    (folder / ".env").write_text("PASSWORD=hunter2")
    release.pack(folder, tmp_path / "hello.tar.gz")
    with tarfile.open(tmp_path / "hello.tar.gz") as tar:
        assert sorted(tar.getnames()) == ["main.py", "tenure-extension.toml"]
    assert release.digest_of(folder) == clean

    signing.create_key(folder / "key.pem")
    with pytest.raises(InvalidArgument, match="would be published"):
        signing.sign(folder, folder / "key.pem")


def list_in_catalogue(site, folder, key, version):
    hello(folder, version)
    signed_archive(folder, key, site.folder / f"hello-{version}.tar.gz")
    listing = {
        "name": "hello",
        "version": version,
        "description": "Greets people",
        "source": f"{site.url}/hello-{version}.tar.gz",
        "digest": release.digest_of(folder),
    }
    (site.folder / "index.json").write_text(json.dumps({"extensions": [listing]}))


def test_a_name_is_installed_and_updated_through_a_catalogue(home, site, folder, key):
    set_policy(home, f'[[catalogue]]\nurl = "{site.url}/index.json"')
    list_in_catalogue(site, folder, key, "1.9")
    assert Installer(home).install("hello")["hello"].version == "1.9"
    list_in_catalogue(site, folder, key, "1.10")
    assert Installer(home).update("hello")["hello"].version == "1.10"

    list_in_catalogue(site, folder, key, "1.2")
    with pytest.raises(Conflict, match="older"):
        Installer(home).update("hello")


def test_a_search_result_grants_nothing(home, tmp_path, site, folder, untouched):
    set_policy(home, f'[[catalogue]]\nurl = "{site.url}/index.json"')
    signing.create_key(tmp_path / "stranger.pem")
    list_in_catalogue(site, folder, tmp_path / "stranger.pem", "1")

    assert catalogue.search(home, "GREETS")[0]
    with pytest.raises(PermissionDenied, match="does not trust"):
        Installer(home).install("hello")
    edit(site.folder / "index.json", f"{site.url}/hello-1.tar.gz", str(folder))
    with pytest.raises(DependencyUnavailable, match="not a catalogue"):
        Installer(home).install("hello")


def test_a_search_fails_or_says_it_is_partial_when_a_catalogue_is_down(home, site, folder, key):
    list_in_catalogue(site, folder, key, "1")
    both = f'[[catalogue]]\nurl = "{site.url}/index.json"\n[[catalogue]]\nurl = "{site.url}/gone"\n'
    set_policy(home, both)
    with pytest.raises(DependencyUnavailable, match="gone"):
        catalogue.search(home)

    set_policy(home, both + "required = false")
    listings, unreachable = catalogue.search(home)
    assert [listing.name for listing in listings] == ["hello"]
    assert "gone" in unreachable[0]
