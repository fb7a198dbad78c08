"""A user's program, from process start: `systems SYSTEM turn|checkout ARGUMENTS`."""

import asyncio
import importlib
import json
import sys


async def main(name: str, job: str, arguments: str) -> None:
    system = importlib.import_module(f"benchmarks.systems.{name}")
    if job == "checkout":
        await system.checkout(**json.loads(arguments))
    else:
        async with system.connect(**json.loads(arguments)) as run_turn:
            print(await run_turn("session", 0), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
