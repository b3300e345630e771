"""Traces a small function once, and from then on adds it to a graph as one call, forwards and backwards.

The host traces every operation of every micro-batch, and most are element-wise steps that all blocks repeat. The
compiler should inline the calls, and so see the same operations.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
from torch_xla.core import xla_builder

Function = Callable[..., tuple[torch.Tensor, ...]]
Call = Callable[..., tuple[torch.Tensor, ...]]  # `call` or `call_directly`.
Signature = tuple[tuple[torch.Size, torch.dtype, bool], ...]  # Of each input, with whether it needs a gradient.


def call(function: Function, inputs: Sequence[torch.Tensor], *constants: Any) -> tuple[torch.Tensor, ...]:
    """Returns `function(*inputs, *constants)`. It must be pure, and cheap: the backward pass computes it again."""
    is_training = torch.is_grad_enabled()
    signature = tuple((each.shape, each.dtype, is_training and each.requires_grad) for each in inputs)
    return _Call.apply(_traced(function, signature, constants), *inputs)


def call_directly(function: Function, inputs: Sequence[torch.Tensor], *constants: Any) -> tuple[torch.Tensor, ...]:
    """Traces each operation every time, which is what train.subgraphs=false asks for."""
    return function(*inputs, *constants)


class _Subgraph:
    """A traced computation, which a call adds to the current graph."""

    def __init__(self, name: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """`inputs` are the placeholders from which the `outputs` have been traced."""
        context = torch_xla._XLAC.lowering.LoweringContext(name)
        context.build(list(outputs))
        self._name = f"xla::{name}"
        self._computation = xla_builder.computation_from_module_proto(name, context.hlo())
        self._places = [context.tensor_parameter_id(each) for each in inputs]  # An input that is not used has -1.
        # Python's numbers have become parameters too.
        self._numbers = {
            place: tensor
            for place, tensor in context.device_parameter_id_tensor_mapping().items()
            if place not in self._places
        }

        self.uses = [place >= 0 for place in self._places]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = self._numbers | {place: each for place, each in zip(self._places, inputs, strict=True) if place >= 0}
        arguments = [given[place] for place in range(len(given))]
        return torch_xla._XLAC._xla_user_computation(self._name, arguments, self._computation)


@functools.cache
def _traced(function: Function, signature: Signature, constants: tuple[Any, ...]) -> tuple[_Subgraph, _Subgraph | None]:
    """Returns the forward subgraph, and the backward one if any input needs a gradient."""
    inputs = [
        xla_builder.create_placeholder_tensor(shape, dtype).requires_grad_(needs) for shape, dtype, needs in signature
    ]
    # A pipeline's hooks for saved tensors are not meant for these.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
        outputs = function(*inputs, *constants)
    name = function.__name__.strip("_")
    wanted = [each for each in inputs if each.requires_grad]
    forward = _Subgraph(name, inputs, outputs)
    if not wanted:
        return forward, None
    incoming = [xla_builder.create_placeholder_tensor(each.shape, each.dtype) for each in outputs]
    # Autograd's own thread lets go of its tensors a moment late. A graph that is cut then would run on placeholders.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(outputs, wanted, incoming)
    return forward, _Subgraph(f"{name}_backward", inputs + incoming, gradients)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, subgraphs: tuple[_Subgraph, _Subgraph | None], *inputs: torch.Tensor) -> Any:
        forward, ctx.backward_subgraph = subgraphs
        used = ctx.backward_subgraph.uses if ctx.backward_subgraph else []
        ctx.save_for_backward(*(each if is_used else None for each, is_used in zip(inputs, used, strict=False)))
        return tuple(forward(inputs))

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> Any:
        gradients = iter(ctx.backward_subgraph([*ctx.saved_tensors, *incoming]))
        return tuple(next(gradients) if needs else None for needs in ctx.needs_input_grad)
