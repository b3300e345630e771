"""Which rule updates each weight, and which tensors that rule keeps beside the weight."""

from trainer.config.schema import OptimConfig
from trainer.model.spec import WeightSpec

# Checkpoints store the state under these names, which are PyTorch's.
MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's.
MOMENTUM = "momentum_buffer"  # Muon's.
STATE_KINDS = (*MOMENTS, MOMENTUM)


def state_kinds(optim: OptimConfig, weight: WeightSpec) -> tuple[str, ...]:
    """Names the tensors that the optimizer keeps for a trained weight. Each is in fp32, and has the weight's shape."""
    is_by_muon = optim.name == "muon" and weight.is_block_matrix
    return (MOMENTUM,) if is_by_muon else MOMENTS
