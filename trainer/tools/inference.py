"""A trained model in one process, on a GPU or the CPU: its held-out loss, and text from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from trainer.backends.native.ops import NativeOps
from trainer.checkpoint.lora_base import whole_weights
from trainer.checkpoint.origin import Reader, open_origin
from trainer.checkpoint.store import Checkpoint
from trainer.data.samples import Samples
from trainer.errors import InputError
from trainer.evaluation.loss_sums import LossSums
from trainer.evaluation.micro_batches import Share, held_out_micro_batches
from trainer.evaluation.scores import PARTS
from trainer.job.device_kinds import device_kind
from trainer.model.growth import Weights
from trainer.model.llama import Llama
from trainer.model.partition import Partition
from trainer.model.shape import ModelShape


@dataclass(frozen=True)
class Sampling:
    """How `continue_text` chooses its tokens."""

    max_tokens: int
    temperature: float  # At 0, it takes the likeliest token.
    seed: int


@torch.no_grad()
def load_model(
    shape: ModelShape, origin: Checkpoint | Path, seq_len: int, cpu_only: bool, precision: str, base: str | None = None
) -> Llama:
    """Loads a checkpoint, or a Hugging Face folder, into this process.

    Any adapters are merged into their `base`, which is by default where the run had it, or what PEFT names.
    """
    accelerator = None if cpu_only else _usable_accelerator()
    device = accelerator or torch.device("cpu")
    uses_bf16 = precision == "bf16" or (precision == "auto" and accelerator is not None)
    dtype = torch.bfloat16 if uses_bf16 else torch.float32
    weights = _open_weights(shape, origin, base)
    partition = Partition(replace(shape, lora=None))
    model = Llama(NativeOps(partition)).to(dtype).to_empty(device=device)
    weights.fill(tile for name, values in model.named_parameters() for tile in partition.tiles(name, values.detach()))
    model.set_positions(seq_len, device)
    return model


def _open_weights(shape: ModelShape, origin: Checkpoint | Path, base: str | None) -> Weights:
    if not isinstance(origin, Path):
        return whole_weights([origin], base)[0]
    opened = open_origin(str(origin.absolute()), shape, Reader("The model"), base)
    if opened.vocab_size != shape.vocab_size:
        raise InputError(f"{origin} has weights for {opened.vocab_size:,} ids, but vocab_size is {shape.vocab_size:,}.")
    return opened.weights


def _usable_accelerator() -> torch.device | None:
    """Returns the accelerator, unless there is none or it would compile a graph for each length of text."""
    built_for = torch.accelerator.current_accelerator()
    if not built_for or device_kind(built_for.type).compiles_each_shape:
        return None
    return torch.accelerator.current_accelerator(check_available=True)  # This may start the runtime, so it is last.


@torch.no_grad()
def held_out_sums(model: Llama, samples: Samples, micro_batch_size: int, text_sizes: np.ndarray | None) -> LossSums:
    """Adds up the losses of a source's samples."""
    device = model.head.device
    sums = LossSums(PARTS, text_sizes)
    for micro_batch in held_out_micro_batches(samples, Share(micro_batch_size)):
        assert micro_batch.slots is not None
        losses = model(micro_batch.tokens.to(device), micro_batch.labels.to(device), micro_batch.starts, per_token=True)
        sums.add(losses.by_token.cpu().numpy(), micro_batch.labels.numpy(), micro_batch.slots)
    return sums


@torch.no_grad()
def continue_text(model: Llama, prompt: list[int], vocab_size: int, sampling: Sampling) -> Iterator[int]:
    """Yields sampled tokens. It is for a quick look: with no KV cache, each token reads all before it again."""
    tokens = list(prompt)
    generator = torch.Generator().manual_seed(sampling.seed)
    for _ in range(sampling.max_tokens):
        inputs = torch.tensor([tokens], device=model.head.device)
        last_state = model.hidden_states(inputs)[-1, 0]
        logits = (model.head[:vocab_size] @ last_state).float().cpu()
        token = _sample(logits, sampling.temperature, generator)
        tokens.append(token)
        yield token


def _sample(logits: torch.Tensor, temperature: float, generator: torch.Generator) -> int:
    if not temperature:
        return int(logits.argmax())
    probabilities = (logits / temperature).softmax(0)
    return int(torch.multinomial(probabilities, 1, generator=generator))
