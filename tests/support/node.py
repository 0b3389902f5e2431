"""Joins a head as one more node, as Ray's own test clusters do, and stays until it is killed.

`ray start --address` does not go with the setting that keeps Ray on loopback.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    address, cpus, gpus = sys.argv[1:]
    ports = {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0}
    settings = RayParams(
        gcs_address=address,
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        object_store_memory=10**8,
        include_log_monitor=False,
        dashboard_agent_listen_port=None,
        **ports,
    )
    node = Node(settings, head=False)
    print("Ray runtime started", flush=True)
    signal.pause()
