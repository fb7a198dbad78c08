"""What tests ask of a session, through the public API."""

from tests.support.waiting import eventually


async def outcome_of(session, content="go", **options):
    """Sends an input, and waits for its result."""
    receipt = await session.send(content, **options)
    assert receipt.status != "rejected", receipt
    return await session.result(receipt.input_id)


async def output_of(session, content="go", **options):
    return succeeded(await outcome_of(session, content, **options))


async def output(session, input_id):
    return succeeded(await session.result(input_id))


def succeeded(result):
    assert result.outcome == "succeeded", result
    return result.output


async def log(session):
    return [event async for event in session.events()]


async def payloads(session, type):
    return [event.payload for event in await log(session) if event.type == type]


async def logged(session, type, times=1):
    """Waits until the log has so many events of a type, and gives their payloads."""

    async def enough():
        found = await payloads(session, type)
        return found if len(found) >= times else None

    return await eventually(enough)


async def states(session):
    """Every state that the session has moved to."""
    return [move["to"] for move in await payloads(session, "session.runner.state.changed")]


async def reaches(session, state):
    async def there():
        return (await session.snapshot()).state == state

    await eventually(there)


async def questions(session, count):
    """Waits until exactly so many approvals or confirmations are open, and gives them by name."""

    async def snapshot():
        seen = await session.snapshot()
        return seen if len(seen.pending) == count else None

    return sorted((await eventually(snapshot)).pending, key=lambda pending: pending.name)


async def question(session):
    return (await questions(session, 1))[0]


def path_of(session):
    return f"/sessions/default/{session.id}"


def nodes(node):
    yield node
    for child in node.children:
        yield from nodes(child)


async def node_of(runtime, session):
    """The session's actor, on whichever host. A node that names an owner only passes calls on."""
    for node in nodes(await runtime.tree()):
        if node.path.endswith(path_of(session)) and "owner" not in node.detail:
            return node
    return None


async def leaves_memory(runtime, session):
    async def gone():
        return await node_of(runtime, session) is None

    await eventually(gone)


async def replay(runtime, session, world, gate="gate"):
    """Kills the session's actor once its agent is at a gate, and lets the next attempt through."""
    await world.reached(gate)
    await runtime.kill(path_of(session))
    await world.reached(gate, times=2)
    world.open(gate)
