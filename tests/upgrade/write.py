"""Writes a release's folder of stored data, by running that release's source from git.

    python -m tests.upgrade.write COMMIT

Each release adds its own folder under `stored/`, and no folder is ever written again. For each
store and each way to end a host, it holds the store and the ledger of what had taken place.
"""

import gzip
import io
import lzma
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.servers import PASSWORD, Postgres, new_database, program, sql
from tests.support.waiting import until
from tests.upgrade.releases import FOLDER

ROOT = Path(__file__).parents[2]

STATUS_BY_ENDING = {"stopped": 0, "killed": -signal.SIGKILL}


class Release:
    """A release's source, run in a folder of its own, on SQLite or on the database at `url`."""

    def __init__(self, source, folder, url=None):
        self.source, self.folder = source, folder
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("TENURE_")}
        self._env["PYTHONPATH"] = os.pathsep.join([str(source), str(ROOT)])
        self._env |= {"TENURE_STORE": url} if url else {"TENURE_HOME": "home"}
        folder.mkdir()

    def run(self, module, *arguments, status=0):
        line = [sys.executable, "-m", module, *arguments]
        ended = subprocess.run(line, cwd=self.folder, env=self._env, timeout=120)
        assert ended.returncode == status, line

    def leave_turns_unfinished(self, ending):
        self.run("tests.upgrade.old_host", self.source, ending, status=STATUS_BY_ENDING[ending])


def unpack_source(commit, scratch):
    source = scratch / "source"
    tar = subprocess.check_output(["git", "archive", commit, "tenure"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(tar)) as files:
        files.extractall(source, filter="data")
    return source


def write(commit, scratch, out):
    source = unpack_source(commit, scratch)
    for ending in STATUS_BY_ENDING:
        write_sqlite(Release(source, scratch / f"sqlite-{ending}"), ending, out)
        with Postgres() as server, new_database(server.url) as url:
            write_postgres(Release(source, scratch / f"postgres-{ending}", url), url, ending, out)


def write_sqlite(release, ending, out):
    release.leave_turns_unfinished(ending)
    folder = release.folder
    save(out / f"sqlite-{ending}.tar.xz", packed(folder / "home"))
    save(out / f"sqlite-{ending}.ledger.jsonl", (folder / "ledger.jsonl").read_bytes())
    if ending == "killed":
        release.run("tenure", "export", "export.jsonl")
        save(out / "export.jsonl.gz", (folder / "export.jsonl").read_bytes())
        [archive] = (folder / "archives").iterdir()
        save(out / "archive.jsonl.gz", gzip.decompress(archive.read_bytes()))
        save(out / "cases.txt", (folder / "cases.txt").read_bytes())


def write_postgres(release, url, ending, out):
    release.leave_turns_unfinished(ending)
    folder = release.folder
    until(lambda: not sql(url, "SELECT 1 FROM tenure.hosts WHERE expires_at > now()"))
    sql(url, "UPDATE tenure.hosts SET machine = NULL")  # It holds this machine's name.
    pg_dump = program("initdb").resolve().with_name("pg_dump")
    dump = subprocess.check_output([pg_dump, "--inserts", "--no-owner", "--no-privileges", url])
    # Without psql's commands and the timeouts, any client can load it into any version.
    dump = re.sub(rb"(?m)^(\\\w+ |SET \w+_timeout ).*\n", b"", dump)
    save(out / f"postgres-{ending}.sql.xz", dump)
    save(out / f"postgres-{ending}.ledger.jsonl", (folder / "ledger.jsonl").read_bytes())
    if ending == "stopped":
        release.run("tenure", "backup", "backup")
        save(out / "backup.tar.xz", packed(folder / "backup"))


def packed(folder):
    """The folder as a tar file, which names no owner."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        tar.add(folder, ".", filter=anonymous)
    return buffer.getvalue()


def save(path, data):
    """Compresses as the name says. It refuses data that tells of this machine, also in hex."""
    for private in (ROOT, sys.base_prefix, tempfile.gettempdir(), PASSWORD):
        text = str(private).encode()
        assert text not in data and text.hex().encode() not in data, f"{path.name} holds {private}"
    compress = {".xz": lzma.compress, ".gz": gzip.compress}.get(path.suffix, bytes)
    path.write_bytes(compress(data))


def main(commit):
    if (FOLDER / commit).exists():
        sys.exit(f"{FOLDER / commit} exists, and what a release wrote is never written again.")
    with tempfile.TemporaryDirectory() as scratch:
        (out := Path(scratch, "out")).mkdir()
        write(commit, Path(scratch), out)
        shutil.copytree(out, FOLDER / commit)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
