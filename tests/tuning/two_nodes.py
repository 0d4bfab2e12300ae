"""A cluster of two nodes with one CPU each, on loopback. It runs until its standard input closes."""

import json
import os
import sys

from efficientdet.tuning.ray_cluster import NODE_OPTIONS, private_ray

if __name__ == "__main__":
    with private_ray(cpus=1) as address:
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        # This is what `ray start --address` does. That command refuses to run while Ray is limited to loopback.
        ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
        options = RayParams(gcs_address=address, num_cpus=1, include_log_monitor=False, **ports, **NODE_OPTIONS)
        worker = Node(options, head=False, shutdown_at_exit=False, spawn_reaper=False)
        raylet = worker.all_processes["raylet"][0].process.pid
        info = {"address": address, "token": os.environ["RAY_AUTH_TOKEN"], "worker": worker.node_id, "pid": raylet}
        print(json.dumps(info), flush=True)
        sys.stdin.read()
