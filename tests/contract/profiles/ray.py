"""A gateway, and a shard on each of three Ray nodes."""

from tests.on_ray.rig import on_three_nodes
from tests.protocol.hosts import CONTRACT_APP, ROOMY


def runtime(request, folder, **settings):
    return on_three_nodes(CONTRACT_APP, **ROOMY | settings)
