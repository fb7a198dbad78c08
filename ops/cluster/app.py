"""A stand-in agent that says which host ran its turn. APP_FOLDER and APP name your own."""

import socket

import tenure


async def agent(turn: tenure.Turn) -> str:
    turn.state["turns"] = turn.state.get("turns", 0) + 1
    host = await turn.step("where", socket.gethostname)
    return f"Turn {turn.state['turns']} ran on {host}: {turn.text}"
