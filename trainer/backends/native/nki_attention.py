"""The document mask and the sliding window under TorchNeuron, through the flash kernels of AWS's NKI Library.

Each query has bounds on the keys that it sees. They are tensors, so one graph serves all batches.
Only TorchNeuron's image can import this module.
"""

from typing import Any

import torch
from nkilib.core.attention.attention_bwd import attention_bwd
from nkilib.core.attention.attention_cte import attention_cte
from torch_neuronx import nki_op
from torch_neuronx.nki_hop import wrap_nki
from torch_neuronx.utils import get_logical_neuron_cores

from trainer.backends.native.context import Context
from trainer.model.kernels import kernel_takes
from trainer.model.ops import first_visible

# TorchNeuron silently drops an argument that a kernel does not have, so never call them without this.
TAKES_BOUNDS = kernel_takes(attention_cte, "bound_min") and kernel_takes(attention_bwd, "bound_min")
# The bounds have no batch axis in SDK 2.29. They have one by 2.31, which brought this argument.
_BOUNDS_HAVE_BATCH_AXIS = kernel_takes(attention_cte, "position_bias")

_GRID = (int(get_logical_neuron_cores()),)
_forward_kernel = wrap_nki(attention_cte)
_backward_kernel = wrap_nki(attention_bwd)


class DocumentBounds:
    """The first key that each token of a micro-batch sees."""

    def __init__(
        self, starts: torch.Tensor, device: torch.device, context: Context | None, window: int | None = None
    ) -> None:
        assert context is None, "The kernels need the whole sequence."
        self.first_keys = first_visible(starts, window).float().to(device)  # fp32 holds every position up to 2**24.

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, context: Context | None
    ) -> torch.Tensor:
        # With bounds, the forward kernel takes no scale but 1.
        scaled = (queries.float() * queries.shape[3] ** -0.5).to(queries.dtype)
        # One call for each sample, because in SDK 2.29 a whole call shares its bounds.
        samples = zip(scaled.unbind(), keys.unbind(), values.unbind(), self.first_keys.unbind(), strict=True)
        return torch.stack([_attend(*sample)[0] for sample in samples])


@nki_op("trainer::attend_in_bounds")
def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, starts: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes one sample's [heads, seq, head_dim]. Returns the result, and the log of each softmax's normalizer."""
    bound_min = starts[:, None]
    if _BOUNDS_HAVE_BATCH_AXIS:
        bound_min = bound_min.repeat(len(queries), 1, 1)
    attended, negated_max, reciprocal_sum = _forward_kernel[_GRID](
        queries.contiguous(),
        keys.contiguous(),
        values.contiguous(),
        scale=1.0,
        causal_mask=True,
        tp_q=True,
        tp_k=True,
        cache_softmax=True,
        bound_min=bound_min.contiguous(),
        bound_max=torch.full_like(bound_min, len(starts)),  # The causal mask is the tighter bound.
    )
    log_normalizer = -(negated_max + reciprocal_sum.log())
    return attended, log_normalizer.float()


@nki_op("trainer::attend_in_bounds_backward")
def _gradients(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    starts: torch.Tensor,
    attended: torch.Tensor,
    log_normalizer: torch.Tensor,
    incoming: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    bound_min = starts[None] if _BOUNDS_HAVE_BATCH_AXIS else starts
    # This kernel takes and returns [batch, heads, head_dim, seq].
    inputs = [part.mT[None].contiguous() for part in (queries, keys, values, attended, incoming)]
    gradients = _backward_kernel[_GRID](
        *inputs,
        log_normalizer[None],
        bound_min=bound_min.contiguous(),
        bound_max=torch.full_like(bound_min, len(starts)),
        use_causal_mask=True,
        mixed_precision=True,
        softmax_scale=1.0,
    )
    of_queries, of_keys, of_values = (gradient[0].mT.contiguous() for gradient in gradients[:3])
    return of_queries, of_keys, of_values


def _keep_for_backward(ctx: Any, inputs: tuple[torch.Tensor, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _backward(ctx: Any, incoming: torch.Tensor, _of_normalizer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *_gradients(*ctx.saved_tensors, incoming), None


_attend.register_autograd(_backward, setup_context=_keep_for_backward)
