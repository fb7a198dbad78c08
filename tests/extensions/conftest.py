import shutil
import ssl
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest
import trustme

from tenure.extensions.broker import publishers
from tenure.extensions.install import signing
from tests.extensions.agents import bench_at
from tests.extensions.support import KIT, ext, hello, install, serving


@pytest.fixture(autouse=True)
def _sandbox(bubblewrap):
    """Extensions run as they do where bubblewrap is installed."""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir(mode=0o700)
    return tmp_path / "home"


@pytest.fixture
def key(home, tmp_path):
    """A publisher's private key, which the home trusts."""
    path = tmp_path / "publisher.pem"
    signing.create_key(path)
    public = signing.sign(hello(tmp_path / "probe"), path)
    publishers.trust(home, "acme", public)
    return path


class Files(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.before(self)
        if not hasattr(self, "answered"):
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A real HTTPS server for `site.folder`, under a certificate authority of its own."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    (folder := tmp_path / "site").mkdir()
    with serving(partial(Files, directory=folder), tls) as server:
        server.folder, server.before = folder, lambda request: None
        yield server


@pytest.fixture
def kit(home, tmp_path):
    """The `kit` extension, installed and allowed, from a copy that a test may change."""
    folder = shutil.copytree(KIT, tmp_path / "kit")
    install(home, folder, "program", "describe", write=[str(tmp_path)])
    return folder


@pytest.fixture
def no_sandbox(home, kit):
    """Lets `kit` run outside, where only its reaper ends its processes and their ids are ours."""
    ext(home, "allow", "kit", "--no-sandbox")


@pytest.fixture
def log(tmp_path):
    """The file to which `kit`'s commands append a line each time that they act."""
    return tmp_path / "log"


@pytest.fixture
async def bench(home, kit):
    async with bench_at(home) as bench:
        yield bench
