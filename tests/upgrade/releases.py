"""Unpacks what a release stored. `python -m tests.upgrade.write` made each folder."""

import lzma
import tarfile
from pathlib import Path

from tests.support.servers import sql

FOLDER = Path(__file__).with_name("stored")
RELEASES = sorted(FOLDER.glob("*/"))


def unpack_home(tar_file, home):
    with tarfile.open(tar_file) as tar:
        tar.extractall(home, filter="data")
    return home


def load_dump(dump, url):
    sql(url, lzma.decompress(dump.read_bytes()).decode())
    return url
