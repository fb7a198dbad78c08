"""Ray's nodes, and draining one. Ray keeps which are draining, so every gateway agrees."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.state import GlobalState, state
from ray._raylet import GcsClient, GcsClientOptions  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from tenure.kernel.errors import Conflict, DependencyUnavailable, NotFound

DRAIN_SECONDS = 600.0
"""For running effects to end, on a node that is drained with no deadline."""


class RayNode(NamedTuple):
    id: str
    name: str
    machine: str
    cpus: int
    is_head: bool
    draining: bool


def live_nodes(cluster: GlobalState = state) -> list[RayNode]:
    draining = cluster.get_draining_nodes()
    rows = [row for row in cluster.node_table() if row["Alive"]]
    return [_node(row, row["NodeID"] in draining) for row in rows]


def seconds_left(node_id: str) -> float | None:
    """None unless the node is draining."""
    deadline = state.get_draining_nodes().get(node_id)
    if deadline is None:
        return None
    return max(1.0, float(deadline) / 1000 - time.time()) if deadline else DRAIN_SECONDS


def drain(address: str, name: str, seconds: float) -> None:
    """Returns when the node has left, which it does once nothing runs on it."""
    ensure_token_if_auth_enabled(create_token_if_missing=False)  # Or Ray aborts the process.
    control, cluster = GcsClient(address=address), GlobalState()
    options = GcsClientOptions.create(address, control.cluster_id.hex(), False, False)
    cluster._initialize_global_state(options)
    node, deadline = _named(name, live_nodes(cluster)), time.time() + seconds
    accepted, why = control.drain_node(
        node.id, DRAIN_NODE_REASON_PREEMPTION, "tenure drain", int(deadline * 1000)
    )
    if not accepted:
        raise Conflict(f"Ray will not drain {node.name}: {why}")
    while any(each.id == node.id for each in live_nodes(cluster)):
        if time.time() > deadline + 10:
            raise DependencyUnavailable(
                f"{node.name} is draining, and something still runs on it.",
                "If `tenure tree` shows no shard there, that is another program's work.",
            )
        time.sleep(0.25)


def _named(name: str, nodes: list[RayNode]) -> RayNode:
    found = [node for node in nodes if name in (node.name, node.machine)]
    if len(found) != 1:
        names = ", ".join(sorted(node.name for node in nodes))
        count = "More than one" if found else "No"
        raise NotFound(f"{count} node is known as {name!r}.", f"The nodes are: {names}.")
    if found[0].is_head:
        raise Conflict(
            f"{name} is the head, and the cluster would end with it.",
            "Start the head with --num-cpus=0, so that it runs no shard.",
        )
    return found[0]


def _node(row: dict[str, Any], draining: bool) -> RayNode:
    id, machine, resources = row["NodeID"], row["NodeManagerHostname"], row["Resources"]
    named = row["NodeName"] not in ("", row["NodeManagerAddress"])
    return RayNode(
        id,
        row["NodeName"] if named else f"{machine}-{id[:6]}",
        machine,
        int(resources.get("CPU", 0)),
        "node:__internal_head__" in resources,
        draining,
    )
