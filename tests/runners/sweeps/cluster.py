"""Sweeps on a head and two workers, and removes the worker on which a run has stalled."""

import socket
import sys
import threading
import time
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from runners import sweep

assert [name for _, name in socket.if_nameindex()] == ["lo"]
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})


def remove_stalled_worker():
    while not Path("stalled").exists():
        time.sleep(0.1)
    raylet = int(Path("stalled").read_text())
    (node,) = (n for n in workers if n.all_processes["raylet"][0].process.pid == raylet)
    cluster.remove_node(node, allow_graceful=False)
    Path("removed").touch()


try:
    workers = [cluster.add_node(num_cpus=1) for _ in range(2)]
    threading.Thread(target=remove_stalled_worker, daemon=True).start()
    sweep.sweep([], sys.argv[1:], "sweep", seeds=2, ray_address=cluster.address)
finally:
    ray.shutdown()
    cluster.shutdown()
