"""`trainer await-nodes`: holds a RayJob back until its workers are there."""

import argparse
import os
import time

from entrypoint.launch.ray import ray_environment
from trainer.errors import Status, require_extra
from trainer.util import console

_READY_S = 60  # For the pods' readiness probes, and for the operator to notice.


def run(options: argparse.Namespace) -> int:
    """In SidecarMode, KubeRay submits a job before its workers are ready, and never notices one that ends before that.

    Such a cluster would stand idle for good. So this wait has no limit, and the pods' scheduler decides.
    """
    require_extra("ray", "ray", "Waiting for a Ray cluster")
    os.environ.update(ray_environment(False, os.environ))
    from entrypoint.launch.ray import cluster

    with cluster.connected(None):
        announced = None
        while True:
            joined = cluster.count_workers()
            if joined >= options.nodes:
                break
            if joined != announced:
                console.say(f"Waiting for workers: {joined} of {options.nodes} have joined.")
                announced = joined
            time.sleep(1)
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        time.sleep(_READY_S)
    return Status.DONE
