"""For a sidecar: agents whose model streams 50 chunks a second."""

import tenure
from benchmarks.scripted import PACED, look_up, pydantic_ai


async def plain(turn: tenure.Turn) -> str:
    """Workload R with no framework."""

    async def choose() -> int:
        return 7

    async def answer() -> str:
        chunks = []
        async for chunk in PACED.answer():
            turn.emit(chunk)
            chunks.append(chunk)
        return "".join(chunks)

    await turn.effect("look_up", look_up, await turn.step("choose", choose))
    return await turn.step("answer", answer)


AGENTS = {"plain": plain, "pydantic_ai": pydantic_ai.tenure_agent(PACED)}
