"""A Ray cluster of several nodes on loopback, from Ray's own test tool. It runs in a process of its own."""

import contextlib
import json
import os
import secrets
import signal
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.command import ROOT, Started


class RayCluster:
    """The head offers no cores. Each worker has one, and its name as its AWS key. `environment` is for a driver."""

    def __init__(self, workers):
        self.workers = workers

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory(prefix="ray-")  # The path of a socket must be short.
        home = Path(self._home.name)
        # A head asks three clouds' metadata servers where it is, unless it finds this file in its home.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": str(home)}
        variables = self.environment | {"HOME": str(home), "PYTHONPATH": str(ROOT)}
        self._process = Started(self.workers, variables, program=[sys.executable, "-m", __name__])
        try:
            self._process.wait_for("The cluster is up.")
        except BaseException:
            self.__exit__()
            raise
        started = json.loads((home / "cluster.json").read_text())
        self.environment["RAY_ADDRESS"] = started["address"]
        self._raylets = started["raylets"]
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._home.cleanup()

    def kill(self, worker):
        raylet = psutil.Process(self._raylets[worker])
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _serve(workers):
    from ray.cluster_utils import Cluster

    os.chdir(Path.home())  # So the nodes do not have the driver's working folder.
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    raylets = {}
    for name in workers:
        os.environ["AWS_ACCESS_KEY_ID"] = name
        raylets[name] = cluster.add_node().all_processes["raylet"][0].process.pid
    Path("cluster.json").write_text(json.dumps({"address": cluster.address, "raylets": raylets}))
    print("The cluster is up.", flush=True)
    signal.pause()


if __name__ == "__main__":
    _serve(sys.argv[1:])
