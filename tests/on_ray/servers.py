"""The first process in a rig's namespace. It owns PostgreSQL and Ray, and takes a call a line."""

import json
import sys
from contextlib import closing

from tenure.host.ray.gateway import PrivateCluster
from tests.support.isolation import require_isolation
from tests.support.servers import Postgres

if __name__ == "__main__":
    require_isolation()
    with Postgres() as postgres, closing(PrivateCluster(cpus=1)) as cluster:
        about = {"store": postgres.url, "address": cluster.address, "variables": cluster.variables}
        print(json.dumps(about), flush=True)
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(cluster, method)(*arguments)), flush=True)
