"""Planted mistakes. mypy and pyright must each report the lines marked `wrong`, and no others."""

import asyncio
import json
import time
from functools import partial
from pathlib import Path
from typing import Any, Literal, assert_type

from pydantic import BaseModel

import tenure
from tenure.testing import throwaway


class Order(BaseModel):
    id: int
    note: str = ""


async def find(id: int) -> Order:
    return Order(id=id)


def refund(order: Order, usd: float = 0.0) -> str:
    return f"Refunded {usd} for {order.id}."


class Bank:
    async def pay(self, *amounts: float) -> bool:
        return bool(amounts)


async def pricer(turn: tenure.Turn[Order]) -> float:
    return turn.input.id * 1.5


def counter(turn: tenure.Turn) -> int:
    return len(turn.text)


async def arguments(turn: tenure.Turn, order: Order) -> None:
    await turn.step("find", find, "7")  # wrong
    await turn.step("find", find)  # wrong
    await turn.step("find", find, 7, 8)  # wrong
    await turn.step("find", order)  # wrong
    await turn.effect("refund", refund, 7)  # wrong
    await turn.effect("refund", refund, order, "5")  # wrong
    await turn.effect("pay", Bank().pay, 1.0, "2")  # wrong
    await turn.step("find", find, 7, retry=3)  # wrong
    await turn.effect("refund", refund, order, limit=20)  # wrong
    await turn.child(pricer, 7)  # wrong


async def results(turn: tenure.Turn, order: Order) -> None:
    found = await turn.step("find", find, 7)
    print(found.total)  # wrong
    receipt = await turn.effect("refund", refund, order)
    print(receipt + 1)  # wrong
    price = await turn.child(pricer, order)
    print(price.upper())  # wrong
    count = await turn.child(counter, "text")
    print(len(count))  # wrong


async def inputs(turn: tenure.Turn[Order]) -> None:
    print(turn.input.total)  # wrong
    print(turn.inputs[0].total)  # wrong
    await turn.step("find", find, turn.input.note)  # wrong


async def signals_and_questions(turn: tenure.Turn) -> None:
    print((await turn.receive("ordered", type=Order)).total)  # wrong
    print(await turn.ask("How many?") + 1)  # wrong
    await turn.ask("Why?", to="boss")  # wrong
    assert_type(await turn.receive("ordered", type=list[Order], timeout=5), list[Order])
    assert_type(await turn.receive("anything"), Any)
    assert_type(await turn.ask("How many?", type=int, to="staff"), int)
    assert_type(await turn.ask("Which?", type=Literal["S", "M"]), Literal["S", "M"])
    assert_type(await turn.ask("How many?", type=int | None), int | None)


async def policies_and_settings(session: tenure.Session, blocking: tenure.sync.Session) -> None:
    await session.send("Hello", policy="qeue")  # wrong
    await session.send("Hello", priority="high")  # wrong
    blocking.send("Hello", policy="interupt")  # wrong
    tenure.open(counter, max_actve=5)  # wrong
    tenure.open(counter, max_active="many")  # wrong
    tenure.open(counter, policy="coalese")  # wrong
    tenure.open(counter, approvals="denied")  # wrong
    tenure.open(counter, limits={"openai": 500})  # wrong
    tenure.spawn("app:agent", idle_timout=5)  # wrong
    tenure.sync.open(counter, hom="data")  # wrong
    throwaway(counter, queue_size=5)  # wrong


async def schedules(runtime: tenure.Runtime) -> None:
    await runtime.schedule("report", "Write it.", session="s", every=60, policy="rejct")  # wrong


async def right_calls(turn: tenure.Turn[Order], plain: tenure.Turn) -> None:
    order = assert_type(turn.input, Order)
    assert_type(plain.input, Any)
    assert_type(await turn.step("find", find, order.id, retries=2, limit="db"), Order)
    assert_type(await turn.step("find", lambda: find(7)), Order)
    assert_type(await turn.step("find", partial(find, id=7)), Order)
    assert_type(await turn.step("make", Bank), Bank)
    assert_type(await turn.step("time", time.time), float)
    assert_type(await turn.step("shout", str.upper, turn.text), str)
    assert_type(await turn.step("count", len, turn.inputs), int)
    assert_type(await turn.effect("refund", refund, order), str)
    assert_type(await turn.effect("refund", refund, order, 5), str)
    assert_type(await turn.effect("pay", Bank().pay, 1.0, 2.0), bool)
    assert_type(await turn.child(pricer, order), float)
    assert_type(await turn.child(pricer, {"id": 7}), float)
    assert_type(await turn.child(counter, ["anything"]), int)
    assert_type(await turn.child("pricer", order), Any)
    await turn.step("wait", asyncio.sleep, 0.1)
    await turn.step("parse", json.loads, turn.text)
    await turn.step("add", lambda a, b: a + b, 1, 2)
    await turn.step("find", find, plain.inputs[0]["id"])
    await turn.effect("say", print, "Hello", order)
    await turn.effect("save", Path("note").write_text, order.note)
    counter(turn)


async def right_settings(session: tenure.Session, store: str | None) -> None:
    await session.send("Hello", policy="coalesce", priority=5)
    await session.send(Order(id=7), policy=tenure.Policy.REJECT)
    tenure.open(pricer, home=Path("data"), store=store, policy=tenure.Policy.QUEUE)
    tenure.open({"pricer": pricer, "counter": counter}, home="data", idle_timeout=5)
    tenure.open(pricer, limits={"openai": {"concurrency": 20}}, allowed_hosts=["example.com"])
    limits = {"openai": {"concurrency": 20, "per_minute": 500}}
    tenure.open(pricer, limits=limits)
    tenure.sync.spawn("app:agent", max_active=5).close()
