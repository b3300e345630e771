import os
import socket
import subprocess
import sys

import pytest

from entrypoint.host.devices import Devices
from entrypoint.launch import environment
from entrypoint.platforms.base import Platform
from tests.support.in_process import job_for


def variables(user):
    return environment.rank_environment(job_for("tiny", "parallel.procs_per_node=4"), Platform("test"), user)


def test_cpu_ranks_share_the_cores_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setattr(environment, "usable_cores", lambda: 9)
    assert variables({})["OMP_NUM_THREADS"] == "2"
    assert variables({"OMP_NUM_THREADS": "5"})["OMP_NUM_THREADS"] == "5"


def test_a_cpu_rank_keeps_the_memory_that_it_has_freed():
    def resident_mb_after_freeing_200(added):
        code = "import psutil; len(b'x' * 200 * 2**20); print(psutil.Process().memory_info().rss >> 20)"
        return int(subprocess.check_output([sys.executable, "-c", code], env=os.environ | added))

    assert resident_mb_after_freeing_200(variables({})) > 200 > resident_mb_after_freeing_200({})


@pytest.mark.parametrize(
    ("recipe", "devices", "name"),
    [
        ("tiny", Devices("cpu"), "GLOO_SOCKET_IFNAME"),
        ("tiny", Devices("cuda", 1), "NCCL_SOCKET_IFNAME"),
        ("llama3.1-8b-trn1", Devices("neuron", 32, "trn1"), "CCOM_SOCKET_IFNAME"),
    ],
)
def test_collectives_get_the_loopback_interface_only_on_one_node(recipe, devices, name):
    def chosen(nodes, user):
        job = job_for(recipe, f"parallel.nodes={nodes}", devices=devices)
        return (user | environment.rank_environment(job, Platform("test"), user)).get(name)

    loopback = socket.if_indextoname(1)
    assert chosen(1, {}) == loopback and chosen(2, {}) is None
    assert chosen(2, {name: "eth0"}) == "eth0"
    assert chosen(1, {name: "eth0"}) == ("eth0" if devices.kind == "neuron" else loopback)
