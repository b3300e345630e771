"""Linear layers through oneDNN, on the processors where PyTorch's own choice for fp32, MKL, is slower.

The choice goes by the processor and not by a timing, so that a resume goes on bit for bit.
"""

from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

_SMALLEST = 2**18  # Values in the larger operand. For a smaller product, oneDNN's set-up costs more than it gains.
_CPU_INFO = Path("/proc/cpuinfo")
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)


def linear(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns `hidden @ weight.T`."""
    return onednn_linear(hidden, weight) if takes_onednn(hidden, weight) else functional.linear(hidden, weight)


def takes_onednn(hidden: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether the product of these two goes through oneDNN."""
    is_large = hidden.numel() > 0 and max(hidden.numel(), weight.numel()) >= _SMALLEST
    return PREFERS_ONEDNN and hidden.is_cpu and hidden.dtype == torch.float32 and is_large


@torch.library.custom_op("trainer::onednn_linear", mutates_args=(), device_types="cpu")
def onednn_linear(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(hidden, weight, None, "none", [], "")


@onednn_linear.register_fake
def _shape(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return hidden.new_empty(*hidden.shape[:-1], len(weight))


def weight_gradient(incoming: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """Returns `incoming.T @ hidden`. oneDNN copies a first operand that is transposed, so that is the narrower one."""
    if incoming.shape[1] <= hidden.shape[1]:
        return onednn_linear(incoming.T, hidden.T)
    return onednn_linear(hidden.T, incoming.T).T


def _keep_inputs(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    hidden, weight = inputs
    ctx.save_for_backward(hidden if weight.requires_grad else None, weight)


def _backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    hidden, weight = ctx.saved_tensors
    of_weight = None if hidden is None else weight_gradient(incoming.flatten(0, -2), hidden.flatten(0, -2))
    of_hidden = onednn_linear(incoming, weight.T) if ctx.needs_input_grad[0] else None
    return of_hidden, of_weight


onednn_linear.register_autograd(_backward, setup_context=_keep_inputs)
