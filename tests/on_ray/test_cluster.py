"""One cluster serves them all, since a node takes seconds to start. The last two use it up."""

import asyncio
import os
import shutil
import signal
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

import psutil
import pytest
import pytest_asyncio

from tenure.kernel.errors import NotFound
from tenure.supervision.supervisor import walk
from tests.on_ray.rig import PATIENCE, rig
from tests.protocol.hosts import TENURE
from tests.support.fixtures import world as world
from tests.support.sessions import question
from tests.support.waiting import eventually, freeze

pytestmark = [
    pytest.mark.xdist_group("ray"),
    pytest.mark.timeout(900),
    pytest.mark.asyncio(loop_scope="module"),
]

APP = "shop.py:AGENTS"
SETTINGS = {"lease_ttl": 8, "probe_interval": 0.5, "probe_timeout": 20, "shutdown_timeout": 1}
NUMBERS = count()


@pytest.fixture(scope="module")
def cluster():
    with rig() as cluster:
        shutil.copy(Path(__file__).with_name("app.py"), cluster.folder / "shop.py")
        (cluster.folder / ".env").write_text("API_KEY=secret\n")
        cluster.start_cluster("second", "third")
        yield cluster


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(cluster):
    return await cluster.gateway(APP, **SETTINGS)


@pytest_asyncio.fixture(loop_scope="module")
async def runtime(gateway):
    async with gateway.connect() as runtime:
        await shards_are(runtime, 3)
        yield runtime


async def shards_are(runtime, number):
    """And they and the gateway know of each other, and of no other host."""

    async def all_agree():
        leases = [n for n in walk(await runtime.tree(limit=9)) if n.path.endswith("/cluster/lease")]
        return [node.detail["other_hosts"] for node in leases] == [number] * (number + 1)

    await eventually(all_agree, PATIENCE)


async def output(session, text="Hello"):
    return (await session.result((await session.send(text)).input_id)).output


async def places(runtime, ids):
    """The process that runs each session's next turn."""
    answers = await asyncio.gather(*(output(runtime.session(id, agent="where")) for id in ids))
    return {id: answer["pid"] for id, answer in zip(ids, answers, strict=True)}


def new_ids(number):
    return [f"s{next(NUMBERS)}" for _ in range(number)]


async def held(runtime, world, agent, number=30):
    """Sessions in mid-turn at the world's gate, with their inputs' ids."""
    about = {"agent": agent, "metadata": {"world": str(world.folder)}}
    sessions = [runtime.session(id, **about) for id in new_ids(number)]
    inputs = {session: (await session.send(session.id)).input_id for session in sessions}
    await world.reached(times=number)
    return inputs


async def results(inputs):
    return [await session.result(input_id) for session, input_id in inputs.items()]


async def test_the_code_reaches_the_nodes_and_hidden_files_do_not(runtime):
    files = (await output(runtime.session(agent="where")))["files"]
    assert "shop.py" in files
    assert [name for name in files if name.startswith(".")] == []


async def test_messages_go_by_ray_and_not_through_the_database(cluster, runtime):
    def posted():
        return cluster.sql("SELECT last_value FROM tenure.messages_id_seq")[0][0]

    before = posted()
    for id in new_ids(20):
        await places(runtime, [id])
    assert posted() - before < 20  # There, each turn would take two or more.


async def test_one_tree_has_nodes_shards_and_sessions_and_any_branch_can_be_killed(runtime, world):
    inputs = await held(runtime, world, "waiting")

    async def it_is_whole():
        paths = {node.path for node in walk(await runtime.tree())}
        has_sessions = any(path.startswith("/hosts/third/0/sessions/default/") for path in paths)
        return has_sessions and {"/ray", "/hosts/head", "/hosts/second"} <= paths

    async def they_have_restarted():
        restarted = {node.path for node in walk(await runtime.tree()) if node.restarts}
        return {"/ray", "/hosts/second/0/journal", "/hosts/third/0"} <= restarted

    await eventually(it_is_whole)
    await runtime.kill("/ray")
    for path in ("/hosts/second/0/journal", "/hosts/third"):
        with suppress(NotFound):  # A shard that answers late has killed it all the same.
            await runtime.kill(path)
    await eventually(they_have_restarted)
    world.open()
    assert [result.output for result in await results(inputs)] == [each.id for each in inputs]


async def test_a_shard_whose_agent_blocks_its_loop_still_answers(runtime, world):
    [(session, first)] = (await held(runtime, world, "blocking", number=1)).items()
    second = (await session.send("second")).input_id
    await shards_are(runtime, 3)
    world.open()
    assert [(await session.result(id)).output for id in (first, second)] == [session.id, "second"]


async def test_a_frozen_shard_is_marked_and_a_killed_one_is_replaced(runtime, world):
    pid = next(iter((await places(runtime, new_ids(1))).values()))
    inputs = await held(runtime, world, "waiting")
    try:
        await freeze(pid)
        tree = await runtime.tree()
    finally:
        os.kill(pid, signal.SIGKILL)
    assert any(node.status == "unreachable" for node in walk(tree))
    world.open()
    assert [result.output for result in await results(inputs)] == [each.id for each in inputs]
    await shards_are(runtime, 3)


async def test_a_fourth_node_takes_a_quarter_and_draining_it_leaves_nothing_uncertain(
    cluster, runtime, world
):
    ids = [f"moving-{number}" for number in range(200)]
    before = await places(runtime, ids)
    await asyncio.to_thread(cluster.tell, "add", "fourth")
    await shards_are(runtime, 4)
    after = await places(runtime, ids)
    moved = Counter(after[id] for id in ids if after[id] != before[id])
    [(newcomer, share)] = moved.items()
    print(f"{share} of {len(ids)} sessions moved.")
    assert newcomer not in before.values()
    assert 35 <= share <= 65

    inputs = await held(runtime, world, "paying")
    draining = asyncio.create_task(asyncio.to_thread(cluster.run, *TENURE, "drain", "fourth"))

    async def has_been_stopping_for_longer_than_a_shutdown_may_take():
        assert not draining.done(), draining.result().stderr
        nodes = {node.path: node for node in walk(await runtime.tree(limit=0))}
        return nodes["/hosts/fourth/0"].status == "stopping" and await asyncio.sleep(2, True)

    await eventually(has_been_stopping_for_longer_than_a_shutdown_may_take, PATIENCE)
    assert psutil.pid_exists(newcomer)
    world.open()
    assert (await draining).stdout == "fourth has left the cluster.\n"
    assert {result.outcome for result in await results(inputs)} == {"succeeded"}
    assert sorted(world.lines()) == sorted(session.id for session in inputs)
    assert await runtime.pending() == []
    await shards_are(runtime, 3)
    assert await places(runtime, ids) == before


@pytest.mark.parametrize(
    ("node", "words"), [("head", "is the head"), ("nowhere", "The nodes are: head, second, third")]
)
async def test_drain_refuses_the_head_and_a_node_that_is_not_there(cluster, node, words):
    answer = await asyncio.to_thread(cluster.run, *TENURE, "drain", node)
    assert answer.returncode == 1
    assert words in answer.stderr


async def test_drain_with_no_token_says_so(cluster, tmp_path):
    env = cluster.environment() | {"HOME": str(tmp_path)}
    env = {name: value for name, value in env.items() if not name.startswith("RAY_AUTH_TOKEN")}
    answer = await asyncio.to_thread(cluster.run, *TENURE, "drain", "third", env=env)
    assert answer.returncode == 1
    assert answer.stderr.strip().endswith("Check RAY_AUTH_TOKEN.")


async def test_a_second_gateway_shares_the_shards_and_leaves_them_running(cluster, runtime):
    ids = new_ids(20)
    before = await places(runtime, ids)
    second = await cluster.gateway(APP, **SETTINGS)
    async with second.connect() as other:
        assert await places(other, ids) == before
    assert await second.stop() == 0
    assert await places(runtime, ids) == before


async def test_an_agent_that_the_nodes_cannot_import_stops_the_start(cluster, tmp_path):
    (tmp_path / "elsewhere.py").write_text("async def agent(turn): pass")
    command = *TENURE, "serve", f"{tmp_path}/elsewhere.py:agent", "--home", tmp_path / "home"
    answer = await asyncio.to_thread(cluster.run, *command)
    assert answer.returncode == 78
    assert "cannot be imported there: ModuleNotFoundError: No module named" in answer.stderr


async def test_without_the_head_the_gateway_is_not_ready_and_then_rejoins_with_its_own_code(
    cluster, gateway, runtime, world
):
    inputs = await held(runtime, world, "waiting")
    await eventually(gateway.is_ready, PATIENCE)
    shop = cluster.folder / "shop.py"
    shop.write_text(shop.read_text().replace("VERSION = 1", "VERSION = 2"))
    (cluster.folder / "later.py").touch()
    await asyncio.to_thread(cluster.tell, "kill", "head")

    async def is_not_ready():
        return not await gateway.is_ready()

    await eventually(is_not_ready, PATIENCE)
    await asyncio.to_thread(cluster.start_cluster)
    await eventually(gateway.is_ready, PATIENCE)
    world.open()
    assert [result.output for result in await results(inputs)] == [each.id for each in inputs]
    shipped = await output(runtime.session(agent="where"))
    assert shipped["version"] == 1
    assert "later.py" not in shipped["files"]


async def test_new_code_gets_new_shards_and_the_old_go_with_their_last_gateway(cluster, gateway):
    id, shop = uuid4().hex, cluster.folder / "shop.py"
    async with gateway.connect() as runtime:
        old = await output(runtime.session(id, agent="where"))
        asked = {}
        for session in (runtime.session(f"{id}-{number}", agent="asking") for number in range(8)):
            await session.send("", input_id="m")
            asked[session.id] = await question(session)
    shop.write_text(shop.read_text() + "VERSION = 3\n")
    successor = await cluster.gateway(APP, **SETTINGS)
    async with successor.connect() as runtime:
        for session in map(runtime.session, asked):
            await session.approve(asked[session.id].id)
            assert (await session.result("m")).output == old["version"]
    assert await gateway.stop() == 0
    await eventually(lambda: not psutil.pid_exists(old["pid"]))
    async with successor.connect() as runtime:
        assert (await output(runtime.session(id)))["version"] == 3
