"""Whether a session in memory belongs on another host, and whether it can go there now."""

from __future__ import annotations

from tenure.actors.registry import SessionAddress
from tenure.cluster.membership import Membership
from tenure.kernel import commands as c
from tenure.kernel.model import SessionState
from tenure.kernel.rules import messages
from tenure.ports.store import Head


class Placement:
    """Asks the membership about one session, and keeps the answer while it stays right."""

    def __init__(self, membership: Membership, address: SessionAddress) -> None:
        self._membership, self._address = membership, address
        self._asked: tuple[object, ...] = ()
        self._host: str | None = None

    def better_host(self, session: SessionState) -> str | None:
        membership, key = self._membership, self._address.key
        if not membership.others:
            return None
        if not session.exists or session.created.provisional:
            # If no host has the agent, one that has any refuses it better than a gateway can.
            able = membership.place(key, self._agent_asked_for())
            return able or (None if membership.profile.agents else membership.place(key, None))
        turn = session.turn
        asked = membership.version, turn and (turn.number, turn.adopted_by, len(turn.misfits))
        if asked != self._asked:
            self._asked, self._host = asked, membership.place(key, session.agent, turn)
        return self._host

    def may_move(self, session: SessionState, head: Head) -> bool:
        """At a safe point: nothing of the session is running here, nor thought to be."""
        if not self.better_host(session):
            return False
        claimed = session.running or (session.turn and session.turn.attempt)
        return head.owner != self._membership.host or not claimed

    def _agent_asked_for(self) -> str | None:
        for request in self._address.unanswered:
            match request.message.command:
                case c.Send(create=c.Create(agent)) | c.Create(agent):
                    return agent
                case c.Signal(create=c.Create(str(agent))):
                    return agent
                case c.OutboxMessage(kind="send") as message:
                    return messages.command_in(message).create.agent
                case c.OutboxMessage(kind="start", body=body):
                    return str(body["agent"])
        return None
