"""Prints the largest relative error of the flash kernel, forward and backward: `python flash.py LNC HEADS KV_HEADS`."""

import sys
from collections.abc import Callable

# isort: off
import torch
import torch_xla
import torch_neuronx  # noqa: F401

# isort: on
from trainer.backends.neuron.attention import flash_attention


def main(lnc: int, heads: int, kv_heads: int) -> None:
    device = torch_xla.device()  # Before the first backward pass, which counts the devices.
    torch.manual_seed(0)
    inputs = [torch.randn(1, count, 2048, 128).bfloat16() for count in (heads, kv_heads, kv_heads)]
    direction = torch.randn(1, heads, 2048, 128).bfloat16()

    def results(attend: Callable[..., torch.Tensor], convert: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        leaves = [convert(part).requires_grad_() for part in inputs]
        output = attend(*leaves)
        output.backward(convert(direction))
        tensors = [output, *(leaf.grad for leaf in leaves)]
        torch_xla.sync()
        return [tensor.detach().cpu().float() for tensor in tensors]

    plain = torch.nn.functional.scaled_dot_product_attention
    exact = results(lambda *parts: plain(*parts, is_causal=True, enable_gqa=True), torch.Tensor.float)
    kernel = results(lambda *parts: flash_attention(*parts, lnc=lnc), lambda part: part.to(device))
    errors = [(ours - right).norm() / right.norm() for ours, right in zip(kernel, exact, strict=True)]
    print("error", torch.stack(errors).max().item())  # Python's max would pass over a NaN.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
