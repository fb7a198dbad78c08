"""Fills the disk under a busy runtime, makes room again, and prints what came of it."""

import asyncio
import json
import os
import resource
import sys
from itertools import count
from pathlib import Path

from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.testing.invariants import check
from tenure.testing.recorder import Recorder

DISK = Path("disk")


def squeeze(how):
    """Leaves a megabyte of room. Returns what gives the rest back."""
    if how == "ballast":
        disk, ballast = os.statvfs(DISK), DISK / "ballast"
        ballast.write_bytes(bytes(disk.f_bavail * disk.f_frsize - 2**20))
        return ballast.unlink
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def main(how):
    effects, acknowledged, numbers = [], [], count()

    async def pay(what):
        await asyncio.sleep(0.005)
        effects.append(what)
        return what * (20_000 if what.endswith("7") else 500)

    async def agent(turn):
        await turn.effect("pay", pay, turn.text)

    async def send():
        """Returns whether the store took it."""
        number = next(numbers)
        session = runtime.session(f"s{number % 50}")
        receipt = await session.send(f"{number:05}")
        accepted = receipt.status != "rejected"
        recorder.note("receipt", session.id, input=receipt.input_id, accepted=accepted)
        if accepted:
            acknowledged.append((session, receipt.input_id))
        return receipt.code != "DEPENDENCY_UNAVAILABLE"

    settings, recorder = load_settings({"home": DISK / f"home-{how}"}), Recorder()
    host = Host({"agent": agent}, settings, observers=[recorder.observer(settings.cancel_timeout)])
    async with host, asyncio.timeout(80):
        runtime, make_room = host.runtime(), squeeze(how)
        refusals = 0
        while refusals < 50:
            refusals = 0 if await send() else refusals + 1
            await asyncio.sleep(0.01 if refusals else 0)
        before = len(acknowledged)
        make_room()
        while len(acknowledged) < before + 20:
            await send()
            await asyncio.sleep(0.01)
        outcomes = {(await session.result(id)).outcome for session, id in acknowledged}
        return {
            "acknowledged before": before,
            "acknowledged after": len(acknowledged) - before,
            "effects": len(effects),
            "outcomes": sorted(outcomes),
            "violations": check(host.system.reader, recorder.notes),
        }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(sys.argv[1]))))
