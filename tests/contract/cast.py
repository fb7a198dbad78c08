"""How the suite's agents are declared, and the few that many tests use."""

from tests.support.world import World

DECLARED = {}


def agent(fn):
    """Serves `fn(turn, world)` under its own name. It may run in another process."""

    async def served(turn):
        return await fn(turn, World(turn.metadata["world"]))

    assert DECLARED.setdefault(fn.__name__, served) is served, f"Two agents are {fn.__name__}."
    return fn


def typed_agent(fn):
    """Serves `fn(turn)` as it is, with its annotations."""
    assert DECLARED.setdefault(fn.__name__, fn) is fn, f"Two agents are {fn.__name__}."
    return fn


@agent
async def echo(turn, world):
    return turn.inputs[0]


@agent
async def gated(turn, world):
    """Writes down its inputs, waits at the gate, and returns them. It raises on `boom`."""
    world.write(turn.inputs)
    await world.wait()
    if turn.text == "boom":
        raise ValueError("It went boom.")
    return turn.inputs


@agent
async def refunder(turn, world):
    decision = await turn.approve("refund", preview={"order": turn.text})
    return await turn.effect("refund", world.write, turn.text) if decision else "No refund."
