"""One node of a private cluster. It writes a byte when it is up, and ends with its stdin.

`ray start` will not do. It refuses a second node on loopback, and always starts an API server,
which asks cloud metadata addresses where it is and reports that usage statistics are off.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import sys
import traceback
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams

from tenure.adapters.ray.private import HEAD, LOOPBACK

_OBJECT_STORE_BYTES = 128 * 1024 * 1024
_LEAN = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "worker_niceness": 0,
}


class _Node(Node):  # type: ignore[misc]
    def start_api_server(self, **options: object) -> None:
        pass


def _start(name: str, address: str, cpus: int | None, folder: str) -> Any:
    head = name == HEAD
    own = f"{folder}/ray"  # Ray opens its folder to everyone, so it lies within the private one.
    of_head = {"gcs_server_port": int(address.rpartition(":")[2]), "_system_config": _LEAN}
    parameters = RayParams(
        node_name=name,
        node_ip_address=LOOPBACK,
        temp_dir=own,
        # Nodes that start together would choose the same names.
        raylet_socket_name=f"{own}/raylet-{os.getpid()}",
        plasma_store_socket_name=f"{own}/objects-{os.getpid()}",
        num_cpus=cpus,
        num_gpus=0,
        resources={"TPU": 0},  # Or it asks a metadata address what kind of TPU it has.
        object_store_memory=_OBJECT_STORE_BYTES,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        no_monitor=True,
        include_log_monitor=head,
        **of_head if head else {"gcs_address": address},
    )
    return _Node(parameters, head=head, shutdown_at_exit=False, spawn_reaper=False)


def main(name: str, address: str, cpus: int | None, folder: str) -> None:
    ready = os.dup(1)
    os.dup2(2, 1)
    try:
        node = _start(name, address, cpus, folder)
        os.write(ready, b".")
        while not node.dead_processes():
            if select.select([0], [], [], 0.5)[0]:  # Its owner has died, and cannot tidy up.
                shutil.rmtree(folder, ignore_errors=True)
                break
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # Only a group that it leads.


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
