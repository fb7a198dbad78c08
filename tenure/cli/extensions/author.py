"""The `tenure ext` commands for authors: init, pack and sign."""

from __future__ import annotations

import shlex
import tempfile
from pathlib import Path

import click

from tenure.cli.extensions.options import with_home
from tenure.cli.options import FILE, FOLDER
from tenure.cli.output import echo, json_option, say
from tenure.extensions.install import release, scaffold
from tenure.extensions.listing import SIGNATURE
from tenure.extensions.manifest import read_manifest
from tenure.extensions.schemas import check_schemas
from tenure.kernel.errors import Conflict, InvalidArgument, NotFound


@click.command()
@click.argument("folder", type=FOLDER)
@with_home
def init(_: Path, folder: Path) -> None:
    """Make a working extension in FOLDER."""
    scaffold.create(folder)
    name, path = folder.resolve().name, str(folder if folder.is_absolute() else f"./{folder}")
    echo(f"Made {path}. To try it:")
    echo(f"  tenure ext install {shlex.quote(path)}")
    click.echo(f"  tenure ext allow {name}\n  tenure x {name} greet --name Ada")


@click.command()
@click.argument("folder", type=click.Path(path_type=Path, exists=True, file_okay=False))
@click.option("--output", "-o", type=FILE)
@json_option
@with_home
def pack(_: Path, folder: Path, output: Path | None) -> None:
    """Pack FOLDER as NAME-VERSION.tar.gz, leaving out hidden files, and lock its requirements."""
    check_schemas(manifest := read_manifest(folder))
    name = f"{manifest.name}-{manifest.version}.tar.gz"
    if output is None:
        is_inside = Path.cwd().is_relative_to(folder.resolve())
        output = folder.resolve().parent / name if is_inside else Path(name)
    if output.resolve().is_relative_to(folder.resolve()) or not output.parent.is_dir():
        raise InvalidArgument(f"{output} cannot be written.", f"Name a place outside {folder}.")
    _lock(folder)
    release.pack(folder, output)
    digest = release.digest_of(folder)
    if (folder / SIGNATURE).exists():
        from tenure.extensions.install.signing import signer_of

        try:
            signer_of(folder, digest)
        except InvalidArgument as stale:
            echo(f"No home will install this until you sign it again. {stale.message}", err=True)
    say(f"Packed {output}\nDigest: {digest}", {"archive": str(output), "digest": digest})


@click.command()
@click.argument("target", type=click.Path(path_type=Path, exists=True))
@click.option("--key", type=FILE, required=True)
@click.option("--new-key", is_flag=True, help="Make the key first.")
@json_option
@with_home
def sign(_: Path, target: Path, key: Path, new_key: bool) -> None:
    """Sign a folder or a packed archive with an Ed25519 key."""
    from tenure.extensions.install import signing

    if new_key and key.exists():
        raise Conflict(f"{key} already exists.", "Leave out --new-key to sign with it.")
    if not (key.parent if new_key else key).exists():
        raise NotFound(f"There is no {key}.", "Add --new-key to make one, in a folder that exists.")
    if new_key:
        signing.create_key(key)
    with tempfile.TemporaryDirectory(dir=None if target.is_dir() else target.parent) as scratch:
        folder = target if target.is_dir() else Path(scratch, "release")
        if folder != target:
            release.Staging(folder).add_archive(target)
        _lock(folder)
        public, digest = signing.sign(folder, key), release.digest_of(folder)
        if folder != target:
            release.pack(folder, signed := Path(scratch, "signed"))
            signed.replace(target)
    sentence = f"Signed {target}\nDigest: {digest}\nPublic key: {public}"
    say(sentence, {"key": public, "digest": digest})


def _lock(folder: Path) -> None:
    from tenure.extensions import locking

    if locking.lock(folder, read_manifest(folder)):
        echo(f"Locked the requirements in {locking.LOCK}.", err=True)
