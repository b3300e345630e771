"""Times attention's forward and backward pass with the document mask, in turns with plain causal attention.

python scripts/bench/document_mask.py [LENGTH]
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable

import torch

from trainer.backends.native import varlen
from trainer.backends.native.attention import DocumentList, causal_attention

ROUNDS = 7
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def seconds(attend: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> float:
    began = time.perf_counter()
    torch.autograd.grad(attend(*(part.permute(1, 2, 0, 3) for part in inputs)).sum(), inputs)
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - began


def main(length: int) -> None:
    on_cpu = DEVICE.type == "cpu"
    options = {"device": DEVICE, "dtype": torch.float32 if on_cpu else torch.bfloat16, "requires_grad": True}
    inputs = [torch.randn(length, 1, heads, 128, **options) for heads in ((4, 1, 1) if on_cpu else (32, 8, 8))]
    make_mask = varlen.DocumentOffsets if varlen.can_run(DEVICE, options["dtype"], 128) else DocumentList
    for count in (1, 8, 64):
        size = length // count
        mask = make_mask(torch.arange(length)[None] // size * size, DEVICE, None)
        masked = functools.partial(mask.attend, context=None)
        ratios = [seconds(masked, inputs) / seconds(causal_attention, inputs) for _ in range(ROUNDS + 1)]
        print(f"{count} documents of {size} tokens on {DEVICE}: {statistics.median(ratios[1:]):.2f}x the time")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 8192)
