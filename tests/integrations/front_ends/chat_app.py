"""An agent for front ends. Run as a module with a socket's descriptor, it serves them."""

import asyncio
import os
import socket
import sys
from contextlib import asynccontextmanager

import tenure
from tests.support.world import World

world = World(".")
print("An agent may print when it is imported.")


async def support(turn):
    return await _WAYS.get(turn.text, _echo)(turn)


async def _echo(turn):
    parts = turn.inputs[0] if isinstance(turn.inputs[0], list) else []
    files = [
        tenure.File.from_json(part)
        for part in parts
        if isinstance(part, dict) and part["type"] == "file"
    ]
    shown = "".join(f" + {file.media_type} {file.url or file.data}" for file in files)
    return f"You said: {turn.text}{shown}"


async def _refund(turn):
    def think():
        turn.emit("Let me ")
        turn.emit("look. ")
        return "Let me look. "

    said = await turn.step("think", think)
    decision = await turn.approve("refund", preview={"order": 7}, editable=True, to="user")
    if decision:
        await turn.effect("refund", world.write, decision.arguments or "refund")
    turn.emit(answer := "Refunded." if decision else "No refund.")
    return said + answer


async def _discount(turn):
    """Asks staff, while a sub-agent asks the user."""
    asked = turn.approve("discount", preview="the margin")
    allowed, said = await asyncio.gather(asked, turn.child(support, "refund"))
    return f"{said} Discount: {bool(allowed)}."


async def _note(turn):
    """Calls the one tool of that name, if there is any."""
    tools = [tool.name for tool in turn.tools() if tool.name.endswith(".note")]
    results = [await turn.tool(name, {"text": "noted"}) for name in tools]
    return str(results) if results else "No tools."


async def _guarded(turn):
    return await turn.effect("pay", lambda: "Paid.", action=tenure.Action("bank"))


async def _ramble(turn):
    async def think():
        turn.emit(text := f"Try {world.count('tries')}")
        await world.wait()
        turn.emit(" is done.")
        return f"{text} is done."

    return await turn.step("think", think)


async def _wire(turn):
    def wire():
        if world.count("wires") == 1:
            raise tenure.Uncertain("The line dropped.")
        return "Wired."

    return await turn.effect("wire", wire)


async def _outage(turn):
    def ask():
        if world.count("asks") == 1:
            raise tenure.Unavailable("The model is down.")
        return "Back."

    return await turn.step("ask", ask)


async def _delegate(turn):
    return await turn.child(support, "refund")


async def _book(turn):
    turn.emit("Gladly. ")
    name = await turn.ask("Your name?")
    turn.emit(f"Hello, {name}. ")
    guests = await turn.ask("How many?", type=int)
    turn.emit(f"Booked for {guests}.")
    return f"Gladly. Hello, {name}. Booked for {guests}."


async def _enquire(turn):
    return f"Hello, {await turn.child(support, 'name')}."


async def _name(turn):
    return await turn.ask("Your name?")


async def _forward(turn):
    return await turn.child(support, "book")


async def _research(turn):
    async def think():
        turn.emit(f"Thought {world.count('thoughts')}", reasoning=True)
        turn.emit(text := "I will look.")
        return text

    await turn.step("plan", think)
    await turn.effect("search", _search, {"query": "secret"})
    return await _ramble(turn)


def _search(arguments):
    world.write("search")
    return {"hits": 3}


async def _locate(turn):
    names = [tool["name"] for tool in turn.client_tools]
    try:
        return f"{names}: {await turn.client_tool('locate', {'exact': True})}"
    except RuntimeError as error:
        return str(error)


async def _count(turn):
    turn.state["count"] = turn.state.get("count", 0) + 1
    turn.state.setdefault("role", "guest")
    return f"{turn.state['role']} {turn.state.get('theme')}"


async def _recall(turn):
    world.count("recalls")
    return repr([past.text for past in await turn.history()])


async def _report(turn):
    return {"total": 3}


async def _fail(turn):
    raise RuntimeError("The database password is wrong.")


_WAYS = {
    way.__name__[1:]: way
    for way in (
        _refund,
        _discount,
        _guarded,
        _note,
        _ramble,
        _wire,
        _outage,
        _delegate,
        _book,
        _enquire,
        _name,
        _forward,
        _research,
        _locate,
        _count,
        _recall,
        _report,
        _fail,
    )
}


OPEN = {
    "show_tools": ["*", "default"],
    "show_reasoning": True,
    "show_state": ["count"],
    "client_state": ["theme"],
}


def web_app():
    from starlette.applications import Starlette
    from starlette.routing import Route

    from tenure.integrations import ag_ui, ai_sdk

    @asynccontextmanager
    async def lifespan(app):
        agent, workers = f"{__spec__.name}:support", int(os.environ["WORKERS"])
        if address := os.environ.get("HOST"):
            opening = tenure.connect(address)
        else:
            opening = tenure.open(agent if workers else support, home="home", workers=workers)
        async with opening as runtime:
            yield {"runtime": runtime}

    def served_by(front_end):
        async def chat(request):
            options = OPEN if "open" in request.query_params else {}
            user, staff = request.path_params["user"], "staff" in request.query_params
            runtime = request.state.runtime
            return await front_end.respond(request, runtime, user=user, staff=staff, **options)

        return chat

    paths = "/sdk/{user}", "/sdk/{user}/{id}", "/sdk/{user}/{id}/stream"
    routes = [Route(path, served_by(ai_sdk), methods=["GET", "POST", "DELETE"]) for path in paths]
    routes.append(Route("/{user}", served_by(ag_ui), methods=["POST"]))
    return Starlette(routes=routes, lifespan=lifespan)


if __name__ == "__main__":
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(web_app(), log_level="warning"))
    server.run([socket.socket(fileno=int(sys.argv[1]))])
