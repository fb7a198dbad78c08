"""`git+URL[@REF][#FOLDER]`: files read straight from a commit's objects.

Nothing is checked out and no `git` runs, so there is no hook, filter or submodule to run either.
"""

import io
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dulwich.client import HTTPUnauthorized, get_transport_and_path
from dulwich.errors import GitProtocolError, NotGitRepository, NotTreeError
from dulwich.object_store import iter_tree_contents, peel_sha, tree_lookup_path
from dulwich.objects import Commit, ObjectID
from dulwich.repo import Repo

from tenure.extensions.install.download import TIMEOUT, Download, Progress, failed
from tenure.extensions.install.release import Staging
from tenure.kernel.errors import NotFound


def export(source: str, scratch: Path, staging: Staging, progress: Progress | None) -> None:
    parts = urlsplit(source.removeprefix("git+"))
    path, _, ref = parts.path.partition("@")
    url = parts._replace(path=path, fragment="").geturl()
    with Repo.init_bare(scratch / "git", mkdir=True) as repo:
        try:
            wanted = _fetch(url, ref or "HEAD", repo, progress)
        except (GitProtocolError, NotGitRepository, HTTPUnauthorized, OSError, ValueError) as error:
            raise failed(source, str(error).replace(url, "it")) from None
        _, commit = peel_sha(repo.object_store, wanted)
        tree = _folder(repo, commit, parts.fragment.strip("/"))
        for entry in iter_tree_contents(repo.object_store, tree):
            name = entry.path.decode(errors="surrogateescape")
            if not stat.S_ISREG(entry.mode):
                staging.add_other(name)
                continue
            content = repo[entry.sha].as_raw_string()
            executable = bool(entry.mode & stat.S_IXUSR)
            staging.add(name, io.BytesIO(content), len(content), executable=executable)


def _fetch(url: str, ref: str, repo: Repo, progress: Progress | None) -> ObjectID:
    wanted: list[ObjectID] = []

    def choose(refs: Mapping[Any, Any], depth: int | None = None) -> list[ObjectID]:
        names = (ref, f"refs/tags/{ref}", f"refs/heads/{ref}")
        found = [refs[name.encode()] for name in names if refs.get(name.encode())]
        if not found and len(ref) != 40:
            raise NotFound(
                f"The repository has no branch or tag {ref!r}.",
                "After the @, give a branch, a tag or a whole commit id.",
            )
        wanted.append(found[0] if found else ObjectID(ref.encode()))
        return wanted

    client, path = get_transport_and_path(url, thin_packs=False, timeout=TIMEOUT)
    file, commit, abort = repo.object_store.add_pack()
    try:
        download = Download(file, progress)
        depth = None if url.startswith("file:") else 1
        client.fetch_pack(path, choose, repo.get_graph_walker(), download.write, depth=depth)
    except BaseException:
        abort()
        raise
    commit()
    if not wanted or wanted[0] not in repo.object_store:
        raise ValueError(f"the server did not send {ref}")
    return wanted[0]


def _folder(repo: Repo, commit: object, folder: str) -> ObjectID:
    try:
        if isinstance(commit, Commit):
            mode, tree = tree_lookup_path(repo.__getitem__, commit.tree, folder.encode())
            if stat.S_ISDIR(mode):
                return tree
    except (KeyError, NotTreeError):
        pass
    raise NotFound(
        f"That commit has no folder {folder!r}.",
        "After the #, give the folder that holds the manifest.",
    )
