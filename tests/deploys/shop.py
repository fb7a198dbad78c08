"""An app as text, which tests edit and deploy as a user would."""

import linecache
import sys
from contextlib import asynccontextmanager
from importlib import invalidate_caches
from pathlib import Path

import tenure
from tests.support.sessions import logged, question
from tests.support.waiting import eventually

V1 = """
import asyncio, dataclasses, pathlib, pydantic, tenure

def did(what):
    with pathlib.Path("ledger").open("a") as ledger:
        print(what, file=ledger)

class Order(pydantic.BaseModel):
    id: str
    usd: int

@dataclasses.dataclass
class Letter:
    order: Order

class Fraud(Exception): pass
class NoCoupon(Exception): pass

def find(id) -> Order:
    did("find")
    return Order(id=id, usd=30)

def coupon(order):
    did("coupon")
    raise NoCoupon(order.id)

async def agent(turn):
    order = await turn.step("find", find, "7")
    try:
        await turn.step("coupon", coupon, order)
    except Fraud:
        return "fraud"
    except NoCoupon:
        pass
    await turn.effect("mail", lambda letter: did("mail"), Letter(order))
    if not await turn.approve("ok?", preview=order):
        return "denied"
    await turn.effect("refund", lambda order: did("refund"), order)
    return "refunded"
"""
BEFORE_THE_QUESTION = ["find", "coupon", "mail"]
MAIL = '    await turn.effect("mail"'


def edited(*pairs, source=V1):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source


def ledger():
    return Path("ledger").read_text().split() if Path("ledger").exists() else []


def write(source):
    """Puts the source in place of the last, as for a new process, and gives the app's name."""
    Path("shop.py").write_text(source)
    for name in ("shop", "shop_errors"):
        sys.modules.pop(name, None)
    invalidate_caches()
    linecache.clearcache()
    return "shop.py:agent"


@asynccontextmanager
async def running(source, **settings):
    async with tenure.open(write(source), **settings) as runtime:
        yield runtime.session("s")


async def left_waiting(source=V1, **settings):
    """Runs a turn as far as its question, stops, and gives that question."""
    async with running(source, **settings) as session:
        await session.send("go", input_id="1")
        await logged(session, "turn.suspended")
        return await question(session)


async def held(session):
    async def snapshot():
        seen = await session.snapshot()
        assert seen.running, await session.result("1")
        return seen.held and seen

    return await eventually(snapshot)
