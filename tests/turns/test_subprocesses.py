"""The processes that a step or an effect starts end with its cancel, or after its host."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import uvloop

import tenure

# A child, a grandchild, and one that has left its parent, its group and its session.
FAMILY = """
python() { exec "$PYTHON" -S -c "import os, time; $1; open('pids', 'a').write(f'{os.getpid()} '); time.sleep(600)"; }
(python "os.fork() and os._exit(0); os.setsid()") &
(python "import signal; signal.signal(15, signal.SIG_IGN)") &
printf "$$ " >> pids
wait
echo went on >> ledger
"""  # noqa: E501


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHON", sys.executable)
    Path("pids").touch()
    yield
    for pid in alive():
        os.kill(pid, signal.SIGKILL)


def alive():
    pids = map(int, Path("pids").read_text().split())
    return [pid for pid in pids if is_alive(pid)]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def with_asyncio():
    return await (await asyncio.create_subprocess_shell(FAMILY)).wait()


def with_run():
    return subprocess.run(["sh", "-c", FAMILY], env={"PYTHON": sys.executable}).returncode


async def in_a_thread():
    return await asyncio.to_thread(lambda: os.system(FAMILY))


async def in_the_loops_executor():
    return await asyncio.get_running_loop().run_in_executor(None, with_run)


def in_its_own_executor():
    with ThreadPoolExecutor() as pool:
        return pool.submit(with_run).result()


def with_posix_spawn():
    return os.waitpid(os.posix_spawnp("sh", ["sh", "-c", FAMILY], os.environ), 0)[1]


def with_multiprocessing(method="fork"):
    (child := multiprocessing.get_context(method).Process(target=os.system, args=[FAMILY])).start()
    child.join()


def tries_again():
    for _ in range(2):
        subprocess.run(FAMILY, shell=True)


async def interrupted(kind, fn):
    async def agent(turn):
        return alive() if turn.text == "next" else await getattr(turn, kind)("work", fn)

    async with tenure.open(agent, cancel_timeout=0.2 if kind == "effect" else 30) as runtime:
        session = runtime.session("s")
        await session.send("first")
        await until(lambda: len(alive()) == 3)
        receipt = await session.send("next", policy="interrupt")
        seen_by_next = (await session.result(receipt.input_id)).output
        await until(lambda: not alive())
    async with tenure.open(agent) as runtime:
        return seen_by_next, await runtime.pending()


@pytest.mark.parametrize(
    "fn",
    [
        with_asyncio,
        with_run,
        in_a_thread,
        tries_again,
        in_the_loops_executor,
        in_its_own_executor,
        with_multiprocessing,
        with_posix_spawn,
    ],
)
async def test_those_of_a_cancelled_step_are_gone_before_the_next_turn(fn):
    assert await interrupted("step", fn) == ([], [])
    assert len(Path("pids").read_text().split()) == 3
    assert not Path("ledger").exists() and not any(Path(".").glob("**/processes/*"))


def test_so_they_are_on_uvloop():
    assert uvloop.run(interrupted("step", with_asyncio)) == ([], [])


@pytest.mark.parametrize("fn", [with_asyncio, with_run, tries_again])
async def test_an_effect_whose_processes_were_ended_is_neither_done_nor_failed(fn):
    _, [question] = await interrupted("effect", fn)
    assert (question.kind, question.name) == ("confirmation", "work")
    assert len(Path("pids").read_text().split()) == 3 and not Path("ledger").exists()


async def test_a_step_that_times_out_does_not_try_again_beside_them():
    def work():
        return alive() if Path("pids").read_text() else with_run()

    async def agent(turn):
        return await turn.step("work", work, timeout=2, retries=30)

    async with tenure.open(agent) as runtime:
        session = runtime.session("s")
        assert (await session.result((await session.send("go")).input_id)).output == []


async def test_a_process_pool_is_reported_and_still_serves_other_calls(caplog):
    async def work():
        await asyncio.wrap_future(pool.submit(abs, -1))
        await with_asyncio()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        await interrupted("step", work)
        worker = await asyncio.wrap_future(pool.submit(os.getpid))
    assert "process.orphan.detected" in caplog.text and str(worker) in caplog.text


async def test_a_stranger_that_has_the_pid_of_a_child_that_ended_is_left_alone():
    async def work():
        child = subprocess.Popen(["true"])
        os.waitpid(child.pid, 0)
        child.pid = stranger.pid  # As if the pid had been used again.
        await with_asyncio()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        await interrupted("step", work)
        assert stranger.poll() is None


async def test_a_server_that_a_finished_effect_started_is_left_running():
    def start():
        Path("pids").write_text(str(subprocess.Popen(["sleep", "600"]).pid))

    async def agent(turn):
        await turn.effect("start", start)
        await turn.step("wait", asyncio.sleep, 600)

    before = subprocess.Popen.__init__, os.system
    for _ in range(2):
        async with tenure.open(agent, shutdown_timeout=5) as runtime:
            await runtime.session("s").send("go", input_id="go")
            await until(alive)
    assert alive() and (subprocess.Popen.__init__, os.system) == before


APP = f"""
import subprocess, tenure

async def agent(turn):
    work = lambda: subprocess.run({FAMILY!r}, shell=True).returncode
    await turn.effect("work", work)
"""


async def test_those_of_a_killed_host_are_ended_before_anything_recovers(caplog):
    Path("app.py").write_text(APP)
    command = [sys.executable, "-m", "tenure", "run", "app:agent", "--home", "home"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as host:
        host.stdin.write(b"go\n")
        host.stdin.flush()
        await until(lambda: len(alive()) == 3)
        host.kill()
    assert len(alive()) == 3
    async with tenure.open(lambda turn: None, home="home"):
        assert not alive()
    assert "process.orphan.detected" in caplog.text and not Path("ledger").exists()
