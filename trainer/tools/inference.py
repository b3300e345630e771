"""A trained model in one process, on a GPU or the CPU: its held-out loss, and text from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trainer.backends.native.attention import DocumentList
from trainer.backends.native.ops import NativeOps
from trainer.batches import held_out_batches
from trainer.checkpoint.lora_base import whole_weights
from trainer.checkpoint.origin import Reader, open_origin
from trainer.checkpoint.store import Checkpoint
from trainer.data.samples import Samples
from trainer.errors import InputError
from trainer.job.device_kinds import device_kind
from trainer.model.growth import Weights
from trainer.model.llama import Llama
from trainer.model.partition import Partition
from trainer.model.shape import ModelShape


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    seed: int


@torch.no_grad()
def load_model(
    shape: ModelShape, origin: Checkpoint | Path, seq_len: int, cpu_only: bool, precision: str, base: str | None = None
) -> Llama:
    """Any adapters are merged into their `base`, which is by default where the run had it, or what PEFT names."""
    accelerator = None if cpu_only else _usable_accelerator()
    device = accelerator or torch.device("cpu")
    dtype = torch.bfloat16 if precision == "bf16" or (accelerator and precision == "auto") else torch.float32
    weights = _published_weights(shape, origin, base) if isinstance(origin, Path) else whole_weights([origin], base)[0]
    partition = Partition(replace(shape, lora=None))
    model = Llama(NativeOps(partition)).to(dtype).to_empty(device=device)
    weights.fill(tile for name, values in model.named_parameters() for tile in partition.tiles(name, values.detach()))
    model.set_positions(seq_len, device)
    return model


def _published_weights(shape: ModelShape, folder: Path, base: str | None) -> Weights:
    opened = open_origin(str(folder.absolute()), shape, Reader("The model"), base)
    if opened.vocab_size != shape.vocab_size:
        raise InputError(f"{folder} has weights for {opened.vocab_size:,} ids, but vocab_size is {shape.vocab_size:,}.")
    return opened.weights


def _usable_accelerator() -> torch.device | None:
    built_for = torch.accelerator.current_accelerator()
    if not built_for or device_kind(built_for.type).compiles_each_shape:
        return None
    return torch.accelerator.current_accelerator(check_available=True)  # Last, since it may start the runtime.


@torch.no_grad()
def summed_loss(model: Llama, samples: Samples, micro_batch_size: int) -> tuple[float, int]:
    total, counted, device = 0.0, 0, model.head.device
    for batch in held_out_batches(samples, micro_batch_size, dp_rank=0, dp=1):
        tokens, labels, starts = batch[0]
        documents = None if starts is None else DocumentList(starts, device, None)
        total += model(tokens.to(device), labels.to(device), documents).item()
        counted += batch.counted_tokens
    return total, counted


@torch.no_grad()
def continue_text(model: Llama, prompt: list[int], vocab_size: int, sampling: Sampling) -> Iterator[int]:
    """Yields sampled tokens. It is for a quick look: with no KV cache, each token reads all before it again."""
    tokens, chance = list(prompt), torch.Generator().manual_seed(sampling.seed)
    for _ in range(sampling.max_tokens):
        last = model.hidden_states(torch.tensor([tokens], device=model.head.device))[-1, 0]
        logits = (model.head[:vocab_size] @ last).float().cpu()
        if sampling.temperature:
            tokens.append(int(torch.multinomial((logits / sampling.temperature).softmax(0), 1, generator=chance)))
        else:
            tokens.append(int(logits.argmax()))
        yield tokens[-1]
