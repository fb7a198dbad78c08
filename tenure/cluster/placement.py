"""Whether a session in memory belongs on another host, and whether it can go there now."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tenure.actors.registry import SessionAddress
from tenure.kernel import commands as c
from tenure.kernel.model import SessionState
from tenure.ports.store import Head

if TYPE_CHECKING:
    from tenure.cluster.membership import Membership


class Placement:
    def __init__(self, roster: Membership, address: SessionAddress) -> None:
        self._roster, self._address = roster, address
        self._version = -1
        self._host: str | None = None

    def better_host(self, session: SessionState) -> str | None:
        roster, key = self._roster, self._address.key
        if not session.about:
            # If no host has the agent, one that has any refuses it better than a gateway can.
            able = roster.place(key, self._agent_asked_for())
            return able or (None if roster.profile.agents else roster.place(key, None))
        if self._version != roster.version:
            self._version, self._host = roster.version, roster.place(key, session.agent)
        return self._host

    def may_move(self, session: SessionState, head: Head) -> bool:
        """At a safe point: nothing of the session is running here, nor thought to be."""
        if not self.better_host(session):
            return False
        claimed = session.running or (session.turn and session.turn.attempt)
        return head.owner != self._roster.host or not claimed

    def _agent_asked_for(self) -> str | None:
        for request in self._address.unanswered:
            match request.message.command:
                case c.Send(create=c.Create(agent)) | c.Create(agent):
                    return agent
                case c.Letter(kind="start", body=body):
                    return str(body["agent"])
        return None
