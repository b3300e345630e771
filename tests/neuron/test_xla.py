"""What needs torch-xla but not NxD."""

import json
import os
import subprocess
import sys

import pytest

from entrypoint.host.devices import Devices
from entrypoint.launch.environment import rank_environment
from entrypoint.platforms.base import Platform
from tests.neuron.simulation import needs_xla
from tests.support.command import with_hooks
from tests.support.in_process import job_for

pytestmark = needs_xla


def run_python(code, **variables):
    environment = with_hooks(os.environ | variables | {"PJRT_DEVICE": "CPU"})
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def neuron_set_up(**variables):
    """The variables as torch-xla leaves them on a Trainium host."""
    code = """
import json, os
from torch_xla._internal import neuron
neuron.configure_pjrt_environment()
print(json.dumps(dict(os.environ)))
"""
    return run_python(code, **variables)


def test_adamw_equals_pytorchs_with_one_graph_for_a_whole_schedule():
    difference, compiles = run_python("""
import torch, torch_xla, torch_xla.debug.metrics
from trainer.backends.neuron.adamw import DeviceAdamW, Traits, settings_vector
from trainer.config.schema import OptimConfig
from trainer.plan.schedule import learning_rate

torch.manual_seed(0)
config, device = OptimConfig(lr=3e-4, min_lr=0, warmup_steps=10), torch_xla.device()
plain = torch.randn(4, 4, requires_grad=True)
lazy = plain.detach().to(device).requires_grad_()
peer = torch.optim.AdamW([plain], betas=config.betas, weight_decay=config.weight_decay)
ours = DeviceAdamW([lazy], traits=[Traits(is_decayed=True, is_vocabulary=False, is_by_muon=False)])
for step in range(1, 1201):
    lr = peer.param_groups[0]["lr"] = learning_rate(config, step, 1200)
    plain.grad = torch.randn(4, 4) * (torch.nan if step == 500 else 1)
    lazy.grad = plain.grad.to(device)
    if step != 500:
        peer.step()
    clip_and_check = lambda gradients, clip_norm: (None, 1, gradients[0].abs().sum() < 1e38)
    ours.step(None, settings_vector(config, lr, 1.0, updates_all=True).to(device), clip_and_check, lambda *_: None)
    torch_xla.sync()
print([(lazy.cpu() - plain).abs().max().item(), torch_xla.debug.metrics.metric_data("CompileTime")[0]])
""")
    assert difference == pytest.approx(0, abs=1e-5)
    assert compiles == 1


def test_torch_xlas_own_neuron_set_up_accepts_a_ranks_environment():
    job = job_for("llama3.1-8b-trn1", "parallel.nodes=2", devices=Devices("neuron", 32, "trn1"))
    ours = rank_environment(job, Platform("test", 2, 1, "head", 29500), {})
    torchrun = {"TORCHELASTIC_RUN_ID": "none", "RANK": "37", "LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "32"}
    found = neuron_set_up(**ours, **torchrun, WORLD_SIZE="64", NEURON_RT_VISIBLE_CORES="0-31")
    names = ("NEURON_RT_ROOT_COMM_ID", "NEURON_RT_VISIBLE_CORES", "NEURON_PJRT_PROCESS_INDEX")
    assert [found[name] for name in names] == ["head:29502", "5", "37"]
