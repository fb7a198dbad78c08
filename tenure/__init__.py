"""Tenure: supervised, durable sessions for AI agents.

async def agent(turn: tenure.Turn) -> str:
    return await turn.step("think", ask_model, turn.text)

async with tenure.open(agent) as runtime:
    session = runtime.session("customer-42")
    receipt = await session.send("Hello")
    result = await session.result(receipt.input_id)
"""

from tenure import sync
from tenure.actors.transcript import Delta, Phase
from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.extensions.action import access
from tenure.extensions.outcomes import ToolFailed
from tenure.host.asgi import routes
from tenure.host.client import connect, spawn
from tenure.host.opening import open
from tenure.host.settings import Settings
from tenure.host.storage.projections import project
from tenure.kernel.errors import (
    CannotStart,
    ChildFailed,
    Code,
    Conflict,
    DependencyUnavailable,
    EffectFailed,
    InternalError,
    InvalidArgument,
    NotDone,
    NotFound,
    PermissionDenied,
    RateLimited,
    TenureError,
    Unauthenticated,
    Unavailable,
    Uncertain,
    UnsupportedCapability,
)
from tenure.kernel.events import Event
from tenure.kernel.results import (
    Admission,
    Answered,
    Decision,
    Deletion,
    LimitUse,
    Outcome,
    PastCall,
    PastTurn,
    Pending,
    Policy,
    Receipt,
    Result,
    Schedule,
    SessionInfo,
    Snapshot,
    TenantInfo,
)
from tenure.kernel.states import State
from tenure.observability.probes import Probe
from tenure.protocol.grants import Grant
from tenure.supervision.actor import Node
from tenure.turn.calls.effects import Done
from tenure.turn.frames import action_id
from tenure.turn.tools import Action
from tenure.turn.turn import Turn
from tenure.values.files import File
from tenure.values.registry import register_type

__all__ = [
    "Action",
    "Admission",
    "Answered",
    "CannotStart",
    "ChildFailed",
    "Code",
    "Conflict",
    "Decision",
    "Deletion",
    "Delta",
    "DependencyUnavailable",
    "Done",
    "EffectFailed",
    "Event",
    "File",
    "Grant",
    "InternalError",
    "InvalidArgument",
    "LimitUse",
    "Node",
    "NotDone",
    "NotFound",
    "Outcome",
    "PastCall",
    "PastTurn",
    "Pending",
    "PermissionDenied",
    "Phase",
    "Policy",
    "Probe",
    "RateLimited",
    "Receipt",
    "Result",
    "Runtime",
    "Schedule",
    "Session",
    "SessionInfo",
    "Settings",
    "Snapshot",
    "State",
    "TenantInfo",
    "TenureError",
    "ToolFailed",
    "Turn",
    "Unauthenticated",
    "Unavailable",
    "Uncertain",
    "UnsupportedCapability",
    "access",
    "action_id",
    "connect",
    "open",
    "project",
    "register_type",
    "routes",
    "spawn",
    "sync",
]
