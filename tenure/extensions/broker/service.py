"""The client of an external decision service, with its HTTP adapter and its cache of answers."""

import asyncio
import pkgutil
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tenure.bridge import to_host_thread
from tenure.extensions.broker.policy import ServiceConfig
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.identity import digest
from tenure.ports.secrets import RevealSecret

FRESH_SECONDS = 30
"""How long a one-time answer may wait for the audit commit before it counts as stale."""
MAX_REUSABLE = 1000

_DecisionService = Callable[[Mapping[str, Any]], Awaitable[Mapping[str, Any]]]
"""An adapter: it takes the question, and returns the fields of `_Reply`."""


class _Reuse(BaseModel):
    seconds: Annotated[float, Field(gt=0, le=3600)]
    uses: Annotated[int, Field(ge=1)]


class _Reply(BaseModel):
    decision: Literal["allow", "deny"]
    reason: str = ""
    reuse: _Reuse | None = None


@dataclass
class ServiceDecision:
    """The service's answer, and for how long and how often it may be reused."""

    allowed: bool
    reason: str
    good_until: float
    uses_left: int

    @property
    def is_stale(self) -> bool:
        # Wall time, because a monotonic clock stands still while a laptop sleeps.
        return time.time() >= self.good_until


class DecisionClient:
    """Asks the decision service. A missing, late or malformed answer means "undecided"."""

    def __init__(self, service: ServiceConfig, reveal: RevealSecret) -> None:
        self.service, self._reveal = service, reveal
        self._ask: _DecisionService | None = None
        self._reusable: dict[str, ServiceDecision] = {}

    async def decide(self, question: dict[str, Any], revocations: int) -> ServiceDecision:
        key = digest([question | {"action_id": None}, revocations])
        known = self._reusable.pop(key, None)
        decision = known if known and not known.is_stale else await self._fetch(question)
        decision.uses_left -= 1
        if decision.uses_left > 0 and len(self._reusable) < MAX_REUSABLE:
            self._reusable[key] = decision
        return decision

    async def _fetch(self, question: dict[str, Any]) -> ServiceDecision:
        try:
            self._ask = self._ask or await to_host_thread(_adapter, self.service, self._reveal)
            asked_at = time.time()
            async with asyncio.timeout(self.service.timeout):
                reply = _Reply.model_validate(await self._ask(question))
            if time.time() > asked_at + self.service.timeout:  # it blocked, or hid the cancel
                raise TimeoutError
        except Exception as error:
            problem = "answered too late" if isinstance(error, TimeoutError) else "failed"
            raise DependencyUnavailable(
                f"The decision service {problem} ({type(error).__name__}).",
                "Nothing was sent. Try again when the service is well.",
            ) from None
        reuse = reply.reuse or _Reuse(seconds=FRESH_SECONDS, uses=1)
        self._reusable = {key: old for key, old in self._reusable.items() if not old.is_stale}
        return ServiceDecision(
            reply.decision == "allow", reply.reason[:500], time.time() + reuse.seconds, reuse.uses
        )


def _adapter(service: ServiceConfig, reveal: RevealSecret) -> _DecisionService:
    if service.url is None:
        custom: _DecisionService = pkgutil.resolve_name(str(service.adapter))
        return custom
    import httpx2

    url, tls = service.url, httpx2.create_ssl_context()  # slow to make, so made once

    async def over_http(question: Mapping[str, Any]) -> Mapping[str, Any]:
        token = service.token and await to_host_thread(reveal, service.token)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        async with httpx2.AsyncClient(verify=tls, timeout=None) as client:
            reply = await client.post(url, json=question, headers=headers)
        return dict(reply.raise_for_status().json())

    return over_http
