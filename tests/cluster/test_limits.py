"""One limit over several host processes, as they join and die."""

import json
import signal

from tests.support.sessions import output
from tests.support.waiting import eventually

SETTINGS = {"limits": json.dumps({"api": {"concurrency": 2, "per_minute": 100}}), "lease_ttl": 600}


async def reaches(host, **wanted):
    async def there():
        [use] = await host.runtime.limits()
        return all(getattr(use, key) == wanted[key] for key in wanted)

    await eventually(there)


async def test_a_limit_holds_over_hosts_and_a_killed_hosts_shares_come_back(serve, world):
    hosts = await serve(2, **SETTINGS)
    ids = {(await host.runtime.diagnostics())["host"]: host for host in hosts}
    coordinator, other = (ids[id] for id in sorted(ids))
    for name in ("a", "b"):
        await coordinator.session(name).send(f"limited {name}", input_id="m")
    await world.reached(times=2)
    for name in ("c", "d"):
        await other.session(name).send(f"limited {name}", input_id="m")
    await reaches(other, in_use=2, waiting=2, last_minute=2)

    await coordinator.stop(signal.SIGKILL)
    await world.reached(times=4)
    # It counts all ten calls that the dead coordinator's note allowed.
    await reaches(other, in_use=2, waiting=2, last_minute=10 + 2)
    assert sorted(world.lines()) == [*"abcd"]
    world.open()
    assert [await output(other.session(name), "m") for name in "abcd"] == [*"abcd"]
    await reaches(other, in_use=0, waiting=0, last_minute=10 + 4)
