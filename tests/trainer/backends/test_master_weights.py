"""bf16 on a rank that shares its state with no other."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tests.support.in_process import built_backend, job_for
from trainer.backends.native.master_weights import MasterWeights
from trainer.runs.progress import Progress


def test_gradients_add_up_in_fp32():
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    masters = MasterWeights({"weight": weight})
    for term in [256, 1, 1, 1]:  # In bf16, 256 + 1 is 256.
        (weight * term).sum().backward()
    assert masters.by_name["weight"].grad.tolist() == [259] * 3
    assert weight.grad is None


def test_one_rank_needs_no_fsdp_and_its_model_follows_the_masters(small_config):
    with built_backend(job_for(small_config, "train.precision=bf16")) as backend:
        backend.load_state({}, Progress())
        for master in backend.parameters.values():
            master.grad = torch.ones_like(master)
        backend.update(backend.empty_tally(), lr=0.001)
    assert not any(isinstance(module, FSDPModule) for module in backend.model_part.modules())
    for name, weight in backend.model_part.named_parameters():
        master = backend.parameters[name]
        torch.testing.assert_close(master, torch.full_like(master, -0.001, dtype=torch.float32))
        assert torch.equal(weight, master.bfloat16())
