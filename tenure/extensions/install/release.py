"""Releases: folders of plain files, each known by one digest whatever its source."""

import gzip
import stat
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from tenure.extensions.listing import digest_of_listing, entries_of, is_left_out, listing_of
from tenure.kernel.errors import InvalidArgument

MAX_BYTES = 256 << 20
MAX_FILES = 10_000
MAX_DEPTH = 32


class Staging:
    """Writes a new release's files, and holds every kind of source to the same limits."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = 0
        self._bytes = 0

    def add(self, name: str, content: IO[bytes], size: int, *, executable: bool) -> None:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
            raise refusal(f"{name!r} would be written outside its folder")
        if is_left_out(path):
            return
        self._files += 1
        self._bytes += size
        if self._files > MAX_FILES or len(path.parts) > MAX_DEPTH:
            raise refusal(f"it has more than {MAX_FILES} files or {MAX_DEPTH} levels")
        if self._bytes > MAX_BYTES:
            raise too_large()
        target = self.folder / path
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as file:
                while size and (chunk := content.read(min(size, 1 << 20))):
                    size -= file.write(chunk)
        except (FileExistsError, NotADirectoryError):
            raise refusal(f"it holds {name!r} twice") from None
        target.chmod(0o555 if executable else 0o444)

    def add_other(self, name: str) -> None:
        """Refuses a link or a device, unless it is where a file would be left out too."""
        if ".." in (path := PurePosixPath(name)).parts or not is_left_out(path):
            raise not_a_file(name)

    def add_folder(self, source: Path) -> None:
        for name, path in files_of(source):
            with path.open("rb") as content:
                self.add(name, content, path.stat().st_size, executable=_is_executable(path))

    def add_archive(self, archive: Path) -> None:
        try:
            with (
                gzip.open(archive) as unzipped,
                tarfile.open(fileobj=_Bounded(unzipped), mode="r|") as tar,  # type: ignore[call-overload]
            ):
                for count, member in enumerate(tar):
                    if count > 2 * MAX_FILES:
                        raise refusal(f"it has more than {MAX_FILES} files")
                    if member.isdir():
                        continue
                    if not member.isreg():
                        self.add_other(member.name)
                        continue
                    executable = bool(member.mode & stat.S_IXUSR)
                    self.add(
                        member.name, tar.extractfile(member), member.size, executable=executable
                    )
        except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise refusal(f"it is not a whole .tar.gz archive ({error})") from None


class _Bounded:
    """Bounds what tarfile reads for itself: headers and skipped members can be bombs too."""

    def __init__(self, source: gzip.GzipFile) -> None:
        self._source = source

    def read(self, size: int) -> bytes:
        if self._source.tell() > MAX_BYTES + MAX_FILES * 4096:
            raise too_large()
        return self._source.read(size)


def files_of(folder: Path) -> Iterator[tuple[str, Path]]:
    for name, found in entries_of(folder):
        if not stat.S_ISREG(found.st_mode):
            raise not_a_file(str(folder / name))
        yield name, folder / name


def digest_of(folder: Path) -> str:
    """Covers each file's name, bytes and executable bit. Only the signature is left out."""
    return digest_of_listing(listing_of(folder))


def pack(folder: Path, archive: Path) -> None:
    """The same files always give the same bytes."""
    files = list(files_of(folder))
    with (
        archive.open("wb") as raw,
        gzip.GzipFile("", "wb", fileobj=raw, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as tar,
    ):
        for name, path in files:
            member = tarfile.TarInfo(name)
            member.size = path.stat().st_size
            member.mode = 0o755 if _is_executable(path) else 0o644
            with path.open("rb") as content:
                tar.addfile(member, content)


def refusal(reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"The release is refused: {reason}.",
        "Its publisher can make a good one with `tenure ext pack`.",
    )


def too_large() -> InvalidArgument:
    return refusal(f"it is larger than {MAX_BYTES >> 20} MiB")


def not_a_file(name: str) -> InvalidArgument:
    return refusal(f"{name!r} is a link or a device, and only plain files are allowed")


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IXUSR)
