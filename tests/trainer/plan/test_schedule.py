import pytest
import torch
from transformers import optimization

from trainer.config.schema import OptimConfig
from trainer.plan.schedule import learning_rate

PEERS = {
    "cosine": lambda optimizer: optimization.get_cosine_with_min_lr_schedule_with_warmup(optimizer, 10, 50, min_lr=0.1),
    "linear": lambda optimizer: optimization.get_polynomial_decay_schedule_with_warmup(optimizer, 10, 50, lr_end=0.1),
    "constant": lambda optimizer: optimization.get_constant_schedule_with_warmup(optimizer, 10),
    "wsd": lambda optimizer: optimization.get_wsd_schedule(
        optimizer, 10, num_decay_steps=5, num_stable_steps=35, decay_type="linear", min_lr_ratio=0.1
    ),
}


@pytest.mark.parametrize("name", PEERS)
def test_schedules_equal_those_of_transformers(name):
    factor = PEERS[name](torch.optim.SGD([torch.zeros(1)], lr=1.0)).lr_lambdas[0]
    optim = OptimConfig(lr=1.0, min_lr=0.1, warmup_steps=10, schedule=name)
    first = 10 if name == "wsd" else 1  # transformers starts this one's warm-up at the floor, not at zero.
    steps = range(first, 51)
    assert [learning_rate(optim, step, 50) for step in steps] == pytest.approx([factor(step) for step in steps])
