import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tenure.extensions.broker import publishers
from tenure.extensions.install.collect import collect
from tenure.extensions.install.installer import Installer
from tenure.extensions.install.release import digest_of
from tenure.extensions.manifest import MANIFEST
from tenure.extensions.profile import ExtensionProfile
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
    environment,
    ext,
    grants_of,
    hello,
    install,
    signed_archive,
)

# Updates a copy of a home again and again, each time killed just before one more change to disk.
KILLED_AT_EVERY_STEP = """
import itertools, os, shutil, signal, sys
from pathlib import Path
import jsonschema
from tenure.extensions.install.installer import Installer

def die_at(step, count=itertools.count()):
    def hook(event, args):
        changes = event in ("os.rename", "os.symlink", "os.remove", "os.mkdir", "os.rmdir")
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (changes or writes) and next(count) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for step in itertools.count():
    home = Path(shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{step}", symlinks=True))
    if os.fork() == 0:
        die_at(step)
        Installer(home, operation="the update").update("hello")
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print(status, flush=True)
    if status != -signal.SIGKILL:
        break
"""


def assert_whole(home):
    entry = current(home)["hello"]
    assert digest_of(ExtensionProfile(home / "extensions").folder(entry.digest)) == entry.digest
    return entry.version


def test_a_kill_at_any_step_of_publishing_leaves_the_old_revision_or_the_new(home, tmp_path):
    Installer(home).install(str(hello(tmp_path / "hello", "1")))
    hello(tmp_path / "hello", "2")
    other = hello(tmp_path / "other")
    command = [sys.executable, "-c", KILLED_AT_EVERY_STEP, home]
    statuses = subprocess.check_output(command, env=environment(home), text=True).split()
    assert statuses == [str(-signal.SIGKILL)] * (len(statuses) - 1) + ["0"]

    versions = []
    for step in range(len(statuses)):
        crashed = tmp_path / f"home-{step}"
        versions.append(assert_whole(crashed))
        Installer(crashed).install(str(other))  # Another change must not hide the outcome.
        published = ExtensionProfile(crashed / "extensions").published_by("the update")
        assert published == (2 if versions[-1] == "2" else None)

        Installer(crashed, operation="the update").update("hello")
        assert (assert_whole(crashed), current(crashed).number) == ("2", 3)
        collect(crashed, keep=0)
        assert not list(crashed.glob("extensions/staging/*"))
    assert versions == sorted(versions) and versions.count("1") > 10 and versions.count("2") > 1


def test_a_full_disk_at_any_flush_leaves_a_whole_revision(home, tmp_path, monkeypatch):
    Installer(home).install(str(hello(tmp_path / "hello", "1")))
    hello(tmp_path / "hello", "2")
    fsync = os.fsync
    for step in itertools.count():
        count = itertools.count()

        def fill(descriptor, step=step, count=count):
            if next(count) >= step:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", fill)
        with pytest.raises(DependencyUnavailable, match="Free some space"):
            Installer(home).update("hello")
        if assert_whole(home) == "2":  # only the very last flush comes after publication
            break
        monkeypatch.setattr(os, "fsync", fsync)
        collect(home, keep=0)  # A release left in place would spare the next try some flushes.
    assert step > 3


def test_of_two_racing_updates_one_wins_and_the_other_gets_a_conflict(home, tmp_path, site, key):
    for version in "123":
        signed_archive(hello(tmp_path / "hello", version), key, site.folder / f"{version}.tgz")
    Installer(home).install(f"{site.url}/1.tgz")
    both_downloading = threading.Barrier(2)
    site.before = lambda request: both_downloading.wait(60)

    with ThreadPoolExecutor() as pool:
        updates = [
            pool.submit(Installer(home).update, "hello", f"{site.url}/{v}.tgz") for v in "23"
        ]

    (winner,) = (update.result() for update in updates if not update.exception())
    (loser,) = (update.exception() for update in updates if update.exception())
    assert isinstance(loser, Conflict)
    assert current(home) == winner and winner.number == 2


def test_a_revision_binds_settings_and_commands_and_rolls_back_as_one(home, tmp_path):
    folder = hello(tmp_path / "hello", "1")
    edit(
        folder / MANIFEST, "[environment]", '[settings]\nsize = { type = "integer" }\n[environment]'
    )
    with pytest.raises(InvalidArgument, match="'size' is a required property"):
        Installer(home).install(str(folder))
    first = Installer(home).install(str(folder), settings={"size": "3"})["hello"]
    edit(folder / MANIFEST, 'version = "1"', 'version = "2"')
    second = Installer(home).update("hello")["hello"]
    third = Installer(home).update("hello", settings={"size": "4"})["hello"]

    assert (first.settings, second.settings, third.settings) == ({"size": 3},) * 2 + ({"size": 4},)
    assert len({first.binding, second.binding, third.binding}) == 3
    assert Installer(home).rollback()["hello"] == second
    assert Installer(home).rollback(1)["hello"] == first
    assert current(home).number == 5


def test_activation_refuses_a_publisher_who_is_no_longer_trusted(home, tmp_path, key):
    Installer(home).install(str(signed_archive(hello(tmp_path / "hello"), key, tmp_path / "a.tgz")))
    Installer(home).remove("hello")
    publishers.distrust(home, "acme")

    with pytest.raises(PermissionDenied, match="does not trust"):
        Installer(home).rollback()


def test_another_publisher_cannot_take_over_a_name(home, tmp_path, key):
    folder = hello(tmp_path / "hello")
    Installer(home).install(str(signed_archive(folder, key, tmp_path / "a.tgz")))

    for change in (Installer(home).install, lambda to: Installer(home).update("hello", to)):
        with pytest.raises(PermissionDenied, match="tenure ext remove hello"):
            change(str(folder))


def test_collection_keeps_the_newest_revisions_and_their_files(home, tmp_path):
    for version in "1234":
        Installer(home).install(str(hello(tmp_path / "hello", version)))

    collect(home, keep=1)

    assert len(list(home.glob("extensions/releases/*"))) == 2
    with pytest.raises(NotFound, match="no revision 2"):
        Installer(home).rollback(2)
    Installer(home).rollback()
    assert assert_whole(home) == "3"


def test_installing_again_restores_files_that_were_deleted(home, tmp_path):
    entry = Installer(home).install(str(hello(tmp_path / "hello", "1")))["hello"]
    shutil.rmtree(ExtensionProfile(home / "extensions").folder(entry.digest))
    collect(home, keep=0)

    Installer(home).update("hello")

    assert assert_whole(home) == "1"


def test_removal_drops_what_was_allowed_and_keeps_what_was_revoked(home, tmp_path):
    install(home, hello(tmp_path / "hello"))
    (grants := grants_of(home)).revoke("hello.greet")

    ext(home, "remove", "hello")
    grants.refresh()

    assert grants.status("hello.greet").revoked and not grants.status("hello.other").operations
