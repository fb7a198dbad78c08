"""Hosts as Ray actors, and the bus between them and their gateways.

    gateway ── socket pair ── driver ── Ray calls ──┬── shard
                                                    └── shard

Ray ends its driver's process when the head is lost, and reads its settings from the environment
as it is imported. So the driver is a child process, and a gateway never imports Ray.

In a gateway:   driver_process, private, sources
Beside Ray:     driver, shard, batching, node, nodes, snapshot
"""
