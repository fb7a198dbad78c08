"""Has Git in a bubblewrap sandbox pass over hidden files, and not see what stands in their place.

Untracked ones are excluded. For tracked ones, a script takes the place of `git` on the `PATH`. It
runs Git on a copy of the index in which they are marked skip-worktree. The mark never reaches the
real index, where it would hide the owner's edits. The script is no guard: it runs in the sandbox.
"""

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from tenure.extensions.sandbox.layout import Mode

EXCLUDES = "/dev/gitignore"

_CONFIG = {"COUNT": "1", "KEY_0": "core.excludesFile", "VALUE_0": EXCLUDES}
_FOLDER = ".tenure-git"
_SCRIPT = r"""
folder=$PWD command= option=
for word do
    case $option:$word in
        -C:/*) folder=$word option= ;;
        -C:*) folder=$folder/$word option= ;;
        -c:*) option= ;;
        :-C | :-c) option=$word ;;
        :--git-dir* | :--work-tree* | :--bare) break ;;
        :-*) ;;
        *) command=$word; break ;;
    esac
done
case $GIT_DIR$GIT_WORK_TREE$GIT_INDEX_FILE:$command in
    :status | :diff) writes= ;;
    :add | :commit | :stash | :reset | :restore) writes=yes ;;
    *) exec "$git" "$@" ;;
esac

top=$("$git" -C "$folder" rev-parse --show-toplevel 2>/dev/null) || exec "$git" "$@"
at_top() { "$git" -C "$top" -c core.quotePath=false "$@"; }
tagged() { at_top ls-files -t --cached --ignored --exclude-from="$excludes" | sed -n "s/^$1 //p"; }
hidden=$(tagged H | while IFS= read -r path; do
    [ -f "$top/$path" ] || printf '%s\n' "$path"
done)
[ "$hidden" ] || exec "$git" "$@"
index=$(at_top rev-parse --absolute-git-dir)/index
[ -w "$index" ] || [ -z "$writes" ] || exec "$git" "$@"

scratch=$(mktemp -d) || exit 128
locked=
trap 'rm -rf "$scratch"; [ -z "$locked" ] || rm -f "$index.lock"' EXIT
trap : HUP INT TERM PIPE
if [ "$writes" ]; then
    (set -C; : >"$index.lock") || { echo "Another git process seems to be running." >&2; exit 128; }
    locked=yes
fi
export GIT_INDEX_FILE="$scratch/index"
cp -p "$index" "$GIT_INDEX_FILE" || exit 128
printf '%s\n' "$hidden" >"$scratch/hidden"
at_top update-index --skip-worktree --stdin <"$scratch/hidden" || exit 128

# A collection in the background would outlive the copy, and take what is staged for garbage.
"$git" -c gc.auto=0 -c maintenance.auto=false "$@"
status=$?

if [ "$writes" ]; then
    tagged S | grep -Fxf "$scratch/hidden" | at_top update-index --no-skip-worktree --stdin &&
        cp -p "$GIT_INDEX_FILE" "$index.lock" && mv "$index.lock" "$index" || exit 128
    locked=
fi
exit $status
"""


def excludes(modes: Mapping[str, Mode]) -> bytes:
    """A pattern for each hidden path, from the top of each repository that it is in."""
    patterns = (
        f"/{path.relative_to(top)}\n"
        for path in (Path(each) for each, mode in modes.items() if mode == "hidden")
        for top in path.parents
        if os.path.lexists(top / ".git")
    )
    return os.fsencode("".join(patterns))


def set_up(
    modes: Mapping[str, Mode], temporary: str, argv: list[str], env: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The command line and variables for a sandbox that has `temporary` as its `/tmp`."""
    env = {f"GIT_CONFIG_{name}": value for name, value in _CONFIG.items()} | env
    search_path = env.get("PATH", os.defpath)
    if not (excludes(modes) and (git := shutil.which("git", path=search_path))):
        return argv, env
    (script := Path(temporary, _FOLDER, "git")).parent.mkdir()
    heading = f"#!/bin/sh\ngit={shlex.quote(os.path.abspath(git))} excludes={EXCLUDES}"
    script.write_bytes(os.fsencode(heading + _SCRIPT))
    script.chmod(0o500)
    if argv[0] == git and os.access(script, os.X_OK):
        argv = [f"/tmp/{_FOLDER}/git", *argv[1:]]
    return argv, env | {"PATH": f"/tmp/{_FOLDER}:{search_path}"}
