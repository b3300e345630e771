"""Prints the largest relative error of a device's attention kernel, in its output and gradients.

The reference is fp32 attention on the CPU, on each document alone.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

LENGTH = 2048
HEAD_DIM = 128
# Where each sample's documents begin. They have one token, or end on and beside the edges of the kernels' tiles.
DOCUMENT_STARTS = [[0, 1, 2, 127, 128, 129, 511, 512, 513, 1024, 2047], [0, 700, 1535, 1537]]
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Kernel:
    device: torch.device
    attend: Attend
    finish: Callable[[], None] = lambda: None  # Makes a lazy device run all of the work as one graph.


def starts_of_tokens(document_starts: Sequence[Sequence[int]], length: int) -> torch.Tensor:
    """Returns the position at which each [batch, seq] token's document begins."""
    starts = torch.zeros(len(document_starts), length, dtype=torch.int32)
    for row, positions in zip(starts, document_starts, strict=True):
        for position in positions:
            row[position:] = position
    return starts


def attend_to_each_document(
    inputs: Sequence[torch.Tensor], document_starts: Sequence[Sequence[int]], window: int | None
) -> torch.Tensor:
    samples = []
    for number, positions in enumerate(document_starts):
        documents = []
        for start, stop in itertools.pairwise([*positions, inputs[0].shape[2]]):
            parts = [part[number : number + 1, :, start:stop] for part in inputs]
            visible = torch.ones(stop - start, stop - start, dtype=torch.bool).tril()
            if window:
                visible = visible.triu(1 - window)
            documents.append(torch.nn.functional.scaled_dot_product_attention(*parts, visible, enable_gqa=True))
        samples.append(torch.cat(documents, dim=2))
    return torch.cat(samples)


def largest_error(
    kernel: Kernel, document_starts: Sequence[Sequence[int]], heads: int, kv_heads: int, window: int | None
) -> float:
    torch.manual_seed(0)
    samples = len(document_starts)
    inputs = [torch.randn(samples, count, LENGTH, HEAD_DIM).bfloat16() for count in (heads, kv_heads, kv_heads)]
    direction = torch.randn(samples, heads, LENGTH, HEAD_DIM).bfloat16()

    exact_inputs = [part.float().requires_grad_() for part in inputs]
    exact_output = attend_to_each_document(exact_inputs, document_starts, window)
    exact = [exact_output, *torch.autograd.grad(exact_output, exact_inputs, direction.float())]

    device_inputs = [part.to(kernel.device).requires_grad_() for part in inputs]
    output = kernel.attend(*device_inputs)
    found = [output, *torch.autograd.grad(output, device_inputs, direction.to(kernel.device))]
    kernel.finish()

    errors = []
    for ours, right in zip(found, exact, strict=True):
        difference = ours.detach().cpu().float() - right
        errors.append(difference.norm() / right.norm())
    return torch.stack(errors).max().item()  # Python's max would pass over a NaN.


def nxd_kernel(starts: torch.Tensor | None, window: int | None, lnc: int) -> Kernel:
    # isort: off
    import torch_xla
    import torch_neuronx  # noqa: F401

    # isort: on
    from trainer.backends.neuron import subgraphs
    from trainer.backends.neuron.attention import DocumentBias, flash_attention, flash_takes_bias
    from trainer.model.ops import first_visible

    device = torch_xla.device()  # Before the first backward pass, which counts the devices.
    bias = None
    if starts is not None:
        if not flash_takes_bias():
            raise SystemExit("The installed flash kernels take no logit_bias, so masked runs use plain attention.")
        bias = DocumentBias(first_visible(starts, window).to(device), torch.bfloat16)
    return Kernel(device, lambda *heads: flash_attention(*heads, bias, lnc, subgraphs.call), torch_xla.sync)


def native_kernel(
    starts: torch.Tensor | None, window: int | None, device: torch.device, on_torch_neuron: bool
) -> Kernel:
    from trainer.backends.native import attention, varlen

    if starts is None:
        return Kernel(device, attention.causal_attention)
    if on_torch_neuron:
        from trainer.backends.native import nki_attention

        if not nki_attention.TAKES_BOUNDS:
            raise SystemExit("The installed flash kernels take no bound_min, so masked runs use plain attention.")
        mask = nki_attention.DocumentBounds(starts, device, None, window)
    elif varlen.can_run(device, torch.bfloat16, HEAD_DIM):
        mask = varlen.DocumentOffsets(starts, device, None, window)
    else:
        mask = attention.DocumentList(starts, device, None, window)
    return Kernel(device, lambda *heads: mask.attend(*heads, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["neuron", "native"])
    parser.add_argument("device")
    parser.add_argument("--masked", action="store_true")
    parser.add_argument("--window", type=int, help="with --masked: a sliding window too")
    parser.add_argument("--lnc", type=int, default=1)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--kv-heads", type=int, default=2)
    options = parser.parse_args()

    document_starts = DOCUMENT_STARTS if options.masked else [[0]]
    starts = starts_of_tokens(document_starts, LENGTH) if options.masked else None
    if options.backend == "neuron":
        kernel = nxd_kernel(starts, options.window, options.lnc)
    else:
        kernel = native_kernel(starts, options.window, torch.device(options.device), options.device == "neuron")
    print("error", largest_error(kernel, document_starts, options.heads, options.kv_heads, options.window))


if __name__ == "__main__":
    main()
