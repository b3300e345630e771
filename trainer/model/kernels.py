"""What is known of the backends' attention and loss kernels. `plan` needs it too, so this imports no torch."""

import inspect
from typing import Any


def kernel_takes(kernel: Any, argument: str) -> bool:
    """Whether an NKI kernel has this argument. NKI's decorator keeps the kernel's function as `func`."""
    return argument in inspect.signature(getattr(kernel, "func", kernel)).parameters


def loss_chunk_tokens(vocab_rows: int, on_cpu: bool) -> int:
    """Returns how many tokens' logits the native loss holds at once. An accelerator needs more to be busy."""
    return max(256, (2**25 if on_cpu else 2**28) // vocab_rows // 128 * 128)
