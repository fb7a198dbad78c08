"""Data of many kinds for tools to change."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

from pydantic import BaseModel, SecretStr

from tenure.integrations import current_turn
from tenure.integrations.conversation import recording
from tests.integrations.differential import Agents, Case, compare
from tests.integrations.plain import durable

T = TypeVar("T")


class Size(Enum):
    LARGE = "large"


class Page(BaseModel, Generic[T]):
    items: list[T]


class Point(NamedTuple):
    x: int
    y: int


class Cart:
    def __init__(self, *items):
        self.items = list(items)

    def __repr__(self):
        return f"Cart{self.items}"


@dataclass(frozen=True, slots=True)
class Login:
    user: str
    password: SecretStr


class BankClient:
    token = "first"

    def __repr__(self):
        return "client"


@dataclass
class Deps:
    total: float = 0
    log: list = field(default_factory=list)
    notes: dict = field(default_factory=dict)
    seen: set = field(default_factory=set)
    cart: Cart = field(default_factory=Cart)
    page: Page[int] = field(default_factory=lambda: Page[int](items=[]))
    login: Login = Login("ann", SecretStr("old password"))
    bank: BankClient = field(default_factory=BankClient)
    other: Any = None


VALUES = [
    datetime(2030, 1, 2, 3, tzinfo=ZoneInfo("Europe/Oslo")),
    timedelta(days=-1, microseconds=1),
    Decimal("1.10"),
    Size.LARGE,
    b"\xff",
    float("inf"),
    Point(1, 2),
    Page[Point](items=[Point(1, 2)]),
    {1: (2,), (3, 4): frozenset({5})},
    Counter("aab"),
    defaultdict(list, a=[1]),
    deque([1], maxlen=2),
    {"$typed": ["leaf"]},
    Cart("pen"),
]


def same_alone(run, make=Deps):
    """Compares `run(deps)`, and what `deps` then holds."""

    async def shown(deps):
        await run(deps)
        return repr(deps)

    def build(world):
        return Agents(lambda content: shown(make()), lambda: durable(shown, lambda turn: make()))

    return compare(Case("Changes", build))


async def wait_for_a_person():
    if recording():
        await current_turn().approve("Replay after a wait")
