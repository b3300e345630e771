"""The repair of gloo's all-gather."""

import subprocess
import sys

import pytest

from entrypoint.stacks.native import KEEP_MEMORY

# Many gathers at once keep both of gloo's threads busy. Without the repair, glibc aborts this within seconds.
MANY_GATHERS = """
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

from trainer.backends.native.collectives import avoid_coalesced_gathers_on_gloo

avoid_coalesced_gathers_on_gloo()
dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
gather = torch.ops._c10d_functional.all_gather_into_tensor
part = torch.arange(8.0)
for _ in range(1500):
    gathered = [gather(part, 1, dist.group.WORLD.group_name) for _ in range(64)]
    assert all(torch.equal(collectives.wait_tensor(whole), part) for whole in gathered)
"""


@pytest.mark.heavy
def test_many_gathers_leave_the_heap_sound(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("GLIBC_TUNABLES", KEEP_MEMORY["GLIBC_TUNABLES"])
    finished = subprocess.run([sys.executable, "-c", MANY_GATHERS], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
