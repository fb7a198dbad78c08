"""The supervision tree as one tenant sees it: its own branches, and not a count of the rest."""

from __future__ import annotations

from dataclasses import replace

from tenure.api.service import Service
from tenure.supervision.actor import Node
from tenure.supervision.supervisor import walk


def tenant_at(path: str) -> str | None:
    """Whose branch a path is in, on this host or another. A session's id may hold anything."""
    host, found, rest = path.partition("/sessions/")
    return rest.partition("/")[0] if found and (not host or host.startswith("/hosts/")) else None


async def of_tenant(service: Service, tenant: str, limit: int | None, path: str | None) -> Node:
    root = await service.tree(limit, path)
    if path is None and any(node.hidden and not tenant_at(node.path) for node in walk(root)):
        root = await service.tree(None)  # The limit may have hidden this very tenant.
    return _seen(root, tenant, limit) or Node("/", root.status, strategy=root.strategy)


def _seen(node: Node, tenant: str, limit: int | None) -> Node | None:
    if owner := tenant_at(node.path):
        kept = node.children[:limit]
        hidden = node.hidden + len(node.children) - len(kept)
        return replace(node, children=kept, hidden=hidden) if owner == tenant else None
    children = [seen for child in node.children if (seen := _seen(child, tenant, limit))]
    return (
        Node(node.path, node.status, children=children, strategy=node.strategy)
        if children
        else None
    )
