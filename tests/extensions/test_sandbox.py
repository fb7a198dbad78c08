"""The sandbox, judged from outside: by the files, servers and processes of the test itself."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest

from tenure.extensions.install.installer import Installer
from tenure.extensions.manifest import MANIFEST
from tenure.extensions.run.process import Process
from tenure.extensions.sandbox import forwarding, landlock, sandboxes
from tenure.host import app_search
from tenure.host.endpoint import find_endpoint
from tests.extensions.agents import bench_at, host_command
from tests.extensions.conftest import Files
from tests.extensions.support import HERE, TENURE, cli, edit, ext, running, serving
from tests.support.waiting import eventually, until

PROBE = HERE / "probe"


@pytest.fixture(params=["bubblewrap", "Landlock"])
def mechanism(request, monkeypatch):
    if request.param == "Landlock":
        monkeypatch.setattr(sandboxes, "_bubblewrap", lambda path: None)
    assert sandboxes.mechanism() == request.param
    return request.param


only_landlock = pytest.mark.parametrize("mechanism", ["Landlock"], indirect=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder: a repository with an app, its settings and its home."""
    for name in ("app.py", "notes.txt", "docs/a.txt", ".git/config", ".git/hooks/pre-commit"):
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("# original")
    (tmp_path / "project/.env").write_text("KEY=hunter2")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def home(project, tmp_path):
    shutil.copytree(PROBE, tmp_path / "probe")
    Installer(home := project / ".tenure").install(str(tmp_path / "probe"))
    ext(home, "allow", "probe")
    (home / "policy.toml").write_text("# original")
    return home


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "file").write_text("outside")
    return folder


@pytest.fixture
def site(outside):
    with serving(partial(Files, directory=outside)) as server:
        server.requests = []
        server.before = server.requests.append
        yield server


async def works(bench, *statements, command="change"):
    """Those of these Python statements that run in the sandbox without an error."""
    errors = await bench.call(f"probe.{command}", {"statements": list(statements)})
    assert isinstance(errors, list), errors
    return [each for each, error in zip(statements, errors, strict=True) if error is None]


async def failure(bench, statement, command="change"):
    error = await bench.call(f"probe.{command}", {"statements": [statement], "catch": False})
    return error["message"]


def reading(path):
    return f"open({str(path)!r}).read()"


def writing(path):
    return f"Path({str(path)!r}).write_text('changed')"


def connecting(port):
    return f"socket.create_connection(('127.0.0.1', {port}), 10)"


def fetching(url):
    return f"assert urlopen('{url}/file', timeout=10).read() == b'outside'"


def contents(folder):
    paths = (path for path in folder.rglob("*") if ".tenure" not in path.parts)
    return {path: path.is_file() and path.read_text() for path in paths}


def processes_with(word):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if word in (process.info["cmdline"] or ())]


async def test_it_works_in_the_working_folder_and_cannot_touch_what_guards_it(
    mechanism, home, project, outside
):
    before = contents(project)
    async with bench_at(home) as bench:
        allowed = reading("app.py"), writing("notes.txt"), writing("docs/new.txt")
        assert await works(bench, *allowed) == [*allowed]
        assert not await works(
            bench,
            *map(reading, (".env", home / "policy.toml", home / "tenure.db", outside / "file")),
            *map(writing, (".env", "tenure.toml", "app.py", home / "policy.toml", home / "new")),
            *map(writing, (".git/config", ".git/hooks/pre-commit", ".git/hooks/new")),
            *(f"os.rename('{name}', 'moved')" for name in (".git", ".tenure", "app.py", ".env")),
            "os.rmdir('tenure.toml')",
            writing("../beside"),
            "os.link('app.py', 'docs/app.py')",
            f"os.symlink('../.env', 'docs/link'); {reading('docs/link')}",
            "assert 'tenure.db' in os.listdir('.tenure')",
            "Path(__file__).chmod(0o644); Path(__file__).write_text('changed')",
            reading("/etc/shadow"),
            reading(f"/proc/{os.getpid()}/environ"),
            f"open('/proc/{os.getpid()}/mem', 'rb')",
            f"os.kill({os.getpid()}, 0)",
            f"import resource; resource.prlimit({os.getpid()}, resource.RLIMIT_NOFILE)",
        )
        assert not await works(bench, writing("docs/a.txt"), writing("new"), command="look")

    (project / "docs/link").unlink()
    changed = {project / "notes.txt": "changed", project / "docs/new.txt": "changed"}
    assert contents(project) == before | changed
    assert (home / "policy.toml").read_text() == "# original"


async def test_modes_times_and_owners_change_only_where_it_can_write(
    mechanism, home, project, outside
):
    guarded = [home, home / "policy.toml", outside, outside / "file", project / ".git/config"]
    guarded += project / "app.py", project / ".git/hooks/pre-commit"
    changes = "chmod({}, 0o777)", "utime({}, (1, 2))", "chown({}, os.getuid(), os.getgid())"
    changes += ("setxattr({}, 'user.a', b'')",)
    (project / "docs/link").symlink_to(outside / "file")
    targets = [*(repr(str(path)) for path in guarded), "'docs/link'", "os.open('app.py', 0)"]

    def attributes():
        files = (path for path in guarded if path.is_file())
        return [path.stat().st_mode for path in guarded], [f.stat().st_ctime_ns for f in files]

    allowed = (
        "os.chmod('notes.txt', 0o640); os.utime('notes.txt', (1, 2))",
        "subprocess.run(['cp', '-a', 'notes.txt', 'docs/copy'], check=True)",
        "os.chmod('a.txt', 0o604, dir_fd=os.open('docs', 0), follow_symlinks=False)",
        "os.utime('docs/link', (3, 4), follow_symlinks=False)",
        "file = tempfile.TemporaryFile(); os.fchmod(file.fileno(), 0o400); os.utime(file.fileno())",
    )
    async with bench_at(home) as bench:
        before = attributes()
        assert not await works(bench, *(f"os.{c.format(t)}" for c in changes for t in targets))
        assert not await works(bench, allowed[0], command="look")
        assert await works(bench, *allowed) == [*allowed]
        assert attributes() == before
    copy = (project / "docs/copy").stat()
    assert (copy.st_mode & 0o777, copy.st_mtime) == (0o640, 2)
    assert (project / "docs/a.txt").stat().st_mode & 0o777 == 0o604
    assert (project / "docs/link").lstat().st_mtime == 4


async def test_data_lasts_through_an_update_and_temporary_files_do_not(mechanism, home, tmp_path):
    data, temporary = "Path.home() / 'kept'", "Path(tempfile.gettempdir(), 'gone')"
    async with bench_at(home) as bench:
        assert await works(bench, f"({data}).touch(); {temporary}.touch()", command="look")
        edit(tmp_path / "probe" / MANIFEST, '"1"', '"2"')
        Installer(home).update("probe")
        assert await works(bench, f"assert ({data}).exists() and not {temporary}.exists()")
    assert not any(home.glob("extensions/tmp/*"))


async def test_a_refusal_names_the_grant_that_lifts_it(mechanism, home, outside, site):
    file = outside / "file"
    async with bench_at(home) as bench:
        assert f"allow probe --read {file}`" in await failure(bench, reading(file))
        assert "no grant lifts that" in await failure(bench, reading(".env"))
        assert "--host HOST" in await failure(bench, fetching(site.url))
        assert not site.requests
        ext(home, "allow", "probe", "--read", outside)
        assert f"allow probe --write {file}`" in await failure(bench, writing(file))
        assert "sandbox" not in await failure(bench, reading(outside / "missing"))
        ext(home, "allow", "probe", "--write", outside, "--network")
        assert await works(bench, f"{fetching(site.url)}; {writing(file)}")
        ext(home, "allow", "probe", "--reset")
        assert not await works(bench, reading(file), connecting(site.server_port))


async def test_what_a_manifest_asks_for_is_shown_and_waits_for_allow(home, tmp_path, outside, site):
    host = site.url.removeprefix("http://")
    with open(tmp_path / "probe" / MANIFEST, "a") as manifest:
        manifest.write(f'[sandbox]\nread = ["{outside}"]\nnetwork = ["{host}"]')
    Installer(home).update("probe")
    asked = reading(outside / "file"), fetching(site.url)
    async with bench_at(home) as bench:
        assert "waits for `allow`" in await failure(bench, asked[0])
        assert not await works(bench, *asked)
        shown = ext(home, "allow", "probe")
        assert str(outside) in shown and host in shown
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert await works(bench, *asked, connecting(other.getsockname()[1])) == [*asked]


@pytest.mark.parametrize("network", ["--network", "--host"])
async def test_no_grant_opens_the_home_or_the_hosts_sockets(home, tmp_path, outside, network):
    (secret := outside / "key").write_text("hunter2")
    (home / "policy.toml").write_text(
        f'resources.a = {{url = "https://a.test", secret = "file:{secret}"}}'
    )
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(f"\0{uuid.uuid4()}")
        abstract.listen()
        async with bench_at(home, listen="127.0.0.1:0", socket=f"{folder}/socket") as bench:
            host = find_endpoint(home).url.removeprefix("http://")
            hosts = [network, host][: 1 + (network == "--host")]
            ext(home, "allow", "probe", "--write", tmp_path, "--write", folder, *hosts)
            ext(home, "allow", "probe", "--write", home / "extensions", "--read", "/")
            assert await works(
                bench,
                writing(outside / "file"),
                *map(reading, (secret, home / "endpoint.json", home / "extensions/current")),
                "os.rename(os.getcwd(), os.getcwd() + '.moved')",
                f"socket.socket(socket.AF_UNIX).connect('{folder}/socket')",
                f"socket.socket(socket.AF_UNIX).connect({abstract.getsockname()!r})",
                f"urlopen('http://{host}/healthz', timeout=10)",
            ) == [writing(outside / "file")]


async def test_from_a_folder_above_it_has_neither_the_projects_settings_nor_their_secrets(
    home, project, site, tmp_path, monkeypatch
):
    (secret := tmp_path / "signing-key").write_text("hunter2" * 5)
    monkeypatch.chdir(tmp_path)
    async with bench_at(home, notify_url=site.url, notify_secret=f"file:{secret}") as bench:
        guarded = reading(secret), reading("project/.env"), writing("project/tenure.toml")
        guarded += (writing("project/.git/config"),)
        assert await works(bench, *guarded, writing("project/new")) == [writing("project/new")]


async def test_a_link_to_a_guarded_file_cannot_be_followed_or_replaced(mechanism, home, project):
    (project / ".env").rename(project / "docs/env")
    (project / ".env").symlink_to("docs/env")
    async with bench_at(home) as bench:
        attempts = reading(".env"), reading("docs/env"), "os.unlink('.env')", writing("notes.txt")
        assert await works(bench, *attempts) == [writing("notes.txt")]


async def test_a_link_that_it_plants_does_not_widen_a_grant(home, project, outside):
    (project / "docs/shared").mkdir()
    ext(home, "allow", "probe", "--read", project / "docs/shared")
    async with bench_at(home) as bench:
        assert await works(
            bench, f"os.rmdir('docs/shared'); os.symlink('{outside}', 'docs/shared')"
        )
        assert not await works(bench, reading("docs/shared/file"), reading(outside / "file"))


async def test_a_file_that_would_take_over_the_app_or_git_is_set_aside(home, project, caplog):
    planted = ".git/commondir", "json.py", "pydantic.py", "app/__init__.py"
    async with bench_at(home) as bench:
        statements = ["os.mkdir('app')", *map(writing, ("harmless.py", *planted))]
        await bench.call("probe.change", {"statements": statements})
    assert not any((project / name).exists() for name in planted)
    assert (project / "harmless.py").exists() and "tool.sandbox.stopped" in caplog.text


async def test_the_whole_network_has_neither_the_store_nor_the_keyring(
    mechanism, home, tmp_path, outside, site, postgres_url, monkeypatch
):
    (keyring := outside / "keyrings").mkdir()
    (keyring / "login.keyring").write_text("hunter2")
    monkeypatch.setenv("XDG_DATA_HOME", str(outside))
    monkeypatch.setenv("TENURE_STORE", postgres_url)
    paths = ["--read", outside] if mechanism == "bubblewrap" else []
    ext(home, "allow", "probe", "--network", *paths)
    keyctl = {"x86_64": 250, "aarch64": 219}[os.uname().machine]
    async with bench_at(home) as bench:
        assert await works(
            bench,
            fetching(site.url),
            connecting(urlsplit(postgres_url).port),
            reading(keyring / "login.keyring"),
            f"import ctypes; assert ctypes.CDLL(None).syscall({keyctl}, 0, -1, 1) > 0",
        ) == [fetching(site.url)]


async def test_a_worker_guards_the_store_and_blobs_that_only_its_host_opens(
    home, project, site, postgres_url, monkeypatch
):
    (blobs := project / "blobs").mkdir()
    (blobs / "note").write_text("private")
    (secret := project / "signing").write_text("private" * 8)
    monkeypatch.setenv("TENURE_NOTIFY_SECRET", f"file:{secret}")
    monkeypatch.setenv("TENURE_STORE", postgres_url)
    ext(home, "allow", "probe", "--network")
    async with bench_at(home, "tests.extensions.agents:caller", workers=1, blobs="blobs") as bench:
        tried = fetching(site.url), connecting(urlsplit(postgres_url).port), reading(blobs / "note")
        assert await works(bench, *tried, reading(secret)) == [fetching(site.url)]


@pytest.mark.parametrize("why", ["cannot close a port", "without closing the web"])
async def test_the_whole_network_is_refused_if_the_hosts_port_would_stay_open(
    home, tmp_path, site, monkeypatch, why
):
    with open(tmp_path / "probe" / MANIFEST, "a") as manifest:
        manifest.write("[sandbox]\nnetwork = true")
    Installer(home).update("probe")
    ext(home, "allow", "probe")
    async with bench_at(home, listen="127.0.0.1:0") as bench:
        port = urlsplit(find_endpoint(home).url).port
        if "web" in why:
            monkeypatch.setattr(sandboxes, "WEB_PORTS", (port,))
        else:
            monkeypatch.setattr(landlock, "version", lambda: landlock.FOR_FILES)
        message = await failure(bench, fetching(site.url))
        assert why in message and "--reset --host HOST" in message and not site.requests
        ext(home, "allow", "probe", "--reset", "--host", site.url.removeprefix("http://"))
        assert await works(bench, fetching(site.url), connecting(port)) == [fetching(site.url)]
        assert "waits for" not in await failure(bench, connecting(port))


async def test_a_guarded_file_that_is_replaced_stays_guarded_and_its_removal_ends_the_sandbox(
    home, project
):
    script = f"""
{writing("begun")}
while not os.path.exists('replaced'): time.sleep(0.01)
while os.access('.git/config', os.W_OK) or os.path.isfile('.env'): time.sleep(0.01)
assert {reading(".git/config")} == 'new'
{writing("guarded")}; time.sleep(60)
"""
    async with bench_at(home) as bench:
        waiting = asyncio.create_task(failure(bench, script))
        await eventually((project / "begun").exists)
        assert await bench.call("probe.change", {"statements": []}, session="other") == []
        assert (project / "tenure.toml").is_dir(), "the first still needs this placeholder"
        for name in ".env", ".git/config", ".git/config":  # The last may get the first's inode.
            (project / "draft").write_text("new")
            (project / "draft").replace(project / name)
        (project / "replaced").touch()
        await eventually((project / "guarded").exists)
        (project / ".env").unlink()
        assert ".env was removed" in await waiting
    assert not (project / "tenure.toml").exists()


async def test_the_users_whole_folder_is_not_given_unasked(home, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    async with bench_at(home) as bench:
        assert f"--read {project}/notes.txt" in await failure(bench, reading(project / "notes.txt"))


def test_the_shell_guards_an_app_that_it_does_not_import(home, project):
    (project / "rules.py").write_text("")
    (project / "bot.py").write_text("async def agent(turn):\n    import rules\n    return 1\n")
    cli(home, "run", "bot:agent", input="hello\n")
    statements = [f"--statements={writing(name)}" for name in ("bot.py", "rules.py", "notes.txt")]

    errors = json.loads(cli(home, "x", "probe", "change", *statements).stdout)

    assert [bool(error) for error in errors] == [True, True, False]


async def test_what_app_py_imports_is_guarded_before_any_host_has_run_it(home, project):
    (project / "app.py").write_text("import rules\n")
    (project / "rules.py").write_text("from docs import limits\n")
    (project / "docs/limits.py").touch()
    (project / ".env.local").write_text("KEY=hunter2")
    async with bench_at(home) as bench:
        tried = *map(writing, ("rules.py", "docs/limits.py")), reading(".env.local")
        assert await works(bench, *tried, writing("notes.txt")) == [writing("notes.txt")]


async def test_an_app_of_any_name_is_guarded_before_any_host_has_run_it(mechanism, home, project):
    guarded = {
        "bot.py": "\ufeffimport os, tenure\r\nimport rules",
        "rules.py": "",
        "bare.py": "async def agent(\n    turn,\n): ...",
        "src/shop/__init__.py": "",
        "src/shop/agents/__init__.py": "from tenure import Turn\nimport prices",
        "src/prices.py": "",
        "jobs/nightly.py": "import tenure.testing, beside, above",
        "jobs/beside.py": "",
        "above.py": "",
    }
    free = {"other.py": "import tenured", "test_bot.py": "import tenure", "jobs/other.py": ""}
    for name, text in (guarded | free).items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    for name in "pipe.py", "src/shop/pipe.py":
        os.mkfifo(project / name)
    async with bench_at(home) as bench:
        tried = *map(writing, guarded | free), "os.rename('jobs', 'moved')"
        assert await works(bench, *tried) == [*map(writing, free)]


async def test_new_files_cannot_push_an_app_past_the_limit_of_the_search(
    home, project, monkeypatch
):
    monkeypatch.setattr(app_search, "MAX_SCRIPTS", 1)
    (project / "docs/bot.py").write_text("import tenure")
    async with bench_at(home) as bench:
        assert await works(bench, "Path('nearer.py').write_text('import tenure')")
    async with bench_at(home) as bench:
        assert await works(bench, *map(writing, ("docs/bot.py", "nearer.py"))) == [
            writing("nearer.py")
        ]


def git(words):
    return f"git -c user.name=Ada -c user.email=ada@example.com {words}".split()


def git_prints(words, expected=""):
    run = f"subprocess.run({git(words)}, capture_output=True, text=True)"
    return f"r = {run}; assert (r.returncode, r.stdout, r.stderr) == (0, {expected!r}, ''), r"


@pytest.mark.parametrize("settings", ["# original", "# edited by its owner"])
async def test_git_passes_over_hidden_files_whether_or_not_it_tracks_them(home, project, settings):
    def outside(words):
        return subprocess.check_output(git(words), text=True)

    (project / "tenure.toml").write_text("# original")
    (project / ".git/hooks/pre-commit").unlink()
    for words in "init -q", "add -f tenure.toml .tenure/policy.toml notes.txt", "commit -qm first":
        outside(words)
    (project / "tenure.toml").write_text(settings)
    steps = (
        git_prints("-C docs add .."),
        git_prints("commit -qm second"),
        writing("notes.txt"),
        git_prints("stash -q"),
        git_prints("status --short"),
        git_prints("stash pop -q"),
        git_prints("diff --name-only", "notes.txt\n"),
        git_prints("commit -qam third"),
        *(writing("docs/a.txt"), git_prints("restore .")),
        *(writing("docs/a.txt"), git_prints("reset -q --hard")),
        f"assert subprocess.run({git('commit -qam empty')}, capture_output=True).returncode == 1",
    )
    async with bench_at(home) as bench:
        assert await bench.call("probe.change", {"statements": steps}) == [None] * len(steps)
        assert await works(bench, git_prints("status --short"), command="look")
        assert not await works(bench, reading("tenure.toml"), writing("tenure.toml"))
        assert "another `kind`" in await failure(bench, writing("notes.txt"), command="look")
        (project / ".git/index.lock").write_text("another's")
        assert "Another git process" in await failure(bench, git_prints("add ."))
        (project / ".git/index.lock").unlink()

    changes = outside("diff --name-status HEAD~2 HEAD").split()
    assert changes == ["A", "app.py", "A", "docs/a.txt", "M", "notes.txt"]
    assert (project / "tenure.toml").read_text() == settings
    assert outside("status --short -uno") == " M tenure.toml\n" * ("edited" in settings)
    assert {line[0] for line in outside("ls-files -v").splitlines()} == {"H"}


async def test_memory_and_processes_have_limits(mechanism, home):
    ext(home, "allow", "probe", "--memory", 64, "--processes", 4)
    sleepers = "[subprocess.Popen(['sleep', '60']) for _ in range({})]; time.sleep({})"
    async with bench_at(home) as bench:
        assert "--memory" in await failure(bench, "held = b'x' * (80 << 20); time.sleep(60)")
        assert "--processes" in await failure(bench, sleepers.format(4, 60))
        assert await works(bench, sleepers.format(3, 0.5))


async def test_a_cancel_reaches_it_and_leaves_no_descendant(mechanism, home, project, monkeypatch):
    def terminate_and_wait(process, terminate=Process.terminate):
        """The second of grace before SIGKILL starts only once the handler has run."""
        terminate(process)
        with ThreadPoolExecutor() as pool:
            pool.submit(until, (docs / "told").exists).result()

    monkeypatch.setattr(Process, "terminate", terminate_and_wait)
    mark, docs = f"60.{uuid.uuid4().int}", project / "docs"
    script = (
        f"signal.signal(signal.SIGTERM, lambda *_: {writing(docs / 'told')});"
        f"subprocess.Popen(['sleep', '{mark}'], start_new_session=True, env={{}}); time.sleep(60)"
    )
    async with bench_at(home, cancel_timeout=60) as bench:
        result = await bench.start("probe.change", {"statements": [script]})
        await eventually(lambda: processes_with(mark))
        await bench.runtime.session("s").interrupt()
        assert (await result).outcome == "cancelled"
        assert (docs / "told").exists() and not processes_with(mark)


async def test_it_ends_with_a_killed_host(home, project):
    mark = f"60.{uuid.uuid4().int}"
    order = ["probe.change", {"statements": [f"subprocess.run(['sleep', '{mark}'], env={{}})"]}]
    with running(host_command(home, order)):
        await eventually(lambda: processes_with(mark))
    await eventually(lambda: not processes_with(mark) and not (project / "tenure.toml").exists())


@only_landlock
async def test_landlock_refuses_grants_that_it_cannot_keep(mechanism, home, project):
    async with bench_at(home) as bench:
        ext(home, "allow", "probe", "--host", "127.0.0.1:1")
        assert "cannot filter hosts" in await failure(bench, "pass")
        ext(home, "allow", "probe", "--reset", "--write", project)
        assert f"cannot hide {home}" in await failure(bench, "pass")
        assert await bench.outcomes() == ["rejected"] * 2


def test_landlock_takes_over_where_namespaces_are_forbidden(home, project):
    """The outer bubblewrap forbids new user namespaces, as a container's seccomp profile does."""
    container = ["bwrap", "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"]
    statements = [f"--statements={each}" for each in (reading(".env"), reading("notes.txt"))]
    command = [*container, sys.executable, "-m", "tenure", "x", "probe", "change", *statements]

    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=True)

    assert json.loads(done.stdout) == ["PermissionError", None]


def test_a_user_who_is_not_root_reaches_hosts_by_name_and_address(home, tmp_path, outside):
    """It runs in a network of its own, where the test gives its server a name and an address."""
    (tmp_path / "hosts").write_text("192.0.2.7 granted.test other.test\n192.0.2.8 mine.test\n")
    ext(home, "allow", "probe", "--host", "granted.test", "--host", "192.0.2.8")
    names = "granted.test", "192.0.2.8", "other.test", "192.0.2.7"
    statements = [f"--statements={fetching(f'http://{name}')}" for name in names]
    command = [sys.executable, HERE / "own_network.py", tmp_path / "hosts", outside]
    command += ["unshare", "--map-user=1000", "--map-group=1000", *TENURE, "x", "probe", "look"]

    done = subprocess.run(
        ["unshare", "-rnm", *command, *statements], stdout=subprocess.PIPE, input=b"", check=True
    )

    assert json.loads(done.stdout) == [None, None, "URLError", "URLError"]


async def test_with_no_sandbox_to_be_had_only_allow_lets_it_run(home, outside, monkeypatch):
    monkeypatch.setattr(sandboxes, "_bubblewrap", lambda path: None)
    monkeypatch.setattr(landlock, "version", lambda: 0)
    async with bench_at(home) as bench:
        assert "allow probe --no-sandbox" in await failure(bench, writing(outside / "file"))
        assert (outside / "file").read_text() == "outside"
        assert "WITHOUT a sandbox" in ext(home, "allow", "probe", "--no-sandbox")
        assert "NO SANDBOX" in ext(home, "list")
        assert await works(bench, writing(outside / "file"))


def test_a_granted_name_cannot_lead_to_this_machine_or_the_store():
    store = [("localhost", 5432)]
    assert forwarding.may_reach("localhost", "127.0.0.1", 8080, store)
    assert not forwarding.may_reach("127.0.0.2", "127.0.0.2", 5432, store)
    for address in "127.0.0.1", "::ffff:127.0.0.1", "0.0.0.0":
        assert not forwarding.may_reach("api.test", address, 8080, store)


async def test_a_program_that_the_sandbox_lacks_is_known_not_to_have_run(home, tmp_path, outside):
    shutil.copy(shutil.which("true"), outside / "program")
    with open(tmp_path / "probe" / MANIFEST, "a") as manifest:
        manifest.write(f'[commands.other]\nmode = "passthrough"\nrun = ["{outside}/program"]')
    Installer(home).update("probe")
    ext(home, "allow", "probe", "--for", "program")
    async with bench_at(home) as bench:
        message = (await bench.call("probe.other", {}))["message"]
        assert "could not start" in message and f"--read {outside}/program" in message
