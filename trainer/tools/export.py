"""A checkpoint as a Hugging Face folder, made on the CPU one file at a time."""

import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from trainer.checkpoint.lora_base import whole_weights
from trainer.checkpoint.manifest import MANIFEST
from trainer.checkpoint.store import Checkpoint
from trainer.errors import InputError, TrainerError
from trainer.model.growth import Weights
from trainer.model.partition import Tile
from trainer.model.shape import INDEX_FILE, ModelShape
from trainer.runs.spikes import SpikeWatch
from trainer.tokens.generation import GENERATION_FILE
from trainer.tokens.tokenizer import from_files
from trainer.tools import peft
from trainer.tools.handover import exported_tokenizer, for_prompts, token_ids
from trainer.util import console

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def export(
    checkpoint: Checkpoint,
    out: Path,
    dtype_name: str = "fp32",
    tokenizer_files: dict[str, bytes] | None = None,
    max_file_bytes: int = 10**9,
    averaged_with: Sequence[Checkpoint] = (),
    base: str | None = None,
    adapter: bool = False,
) -> None:
    """Writes the model into `out`. The config comes last, so a folder that transformers accepts is a whole one.

    LoRA's adapters are merged into their `base`, by default where the run had it. With `adapter` they go out alone.
    """
    _check_together(checkpoint, averaged_with)
    if out.exists() and any(path.name != ".partial" for path in out.iterdir()):
        raise InputError(f"{out} already exists and is not empty. Choose another --out, or empty it.")
    tokenizer = exported_tokenizer(checkpoint, from_files(tokenizer_files, "--tokenizer") if tokenizer_files else None)
    adapter_config = peft.adapter_config(checkpoint.manifest, base) if adapter else None
    stored = [] if adapter else whole_weights([checkpoint, *averaged_with], base)
    draft = out / ".partial"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)

    dtype = _DTYPES[dtype_name]
    try:
        if adapter:
            peft.write_adapter(checkpoint, draft, dtype)
        else:
            _write_weights(stored, checkpoint.manifest.shape, draft, dtype, max_file_bytes)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        if isinstance(error, FileNotFoundError) and MANIFEST not in checkpoint.folder.files():
            raise TrainerError(f"{checkpoint.folder} was pruned during the export. Run it again.") from error
        raise TrainerError(f"The export to {out} failed: {error}") from error
    seq_len = checkpoint.manifest.longest_seq_len
    for name, content in (for_prompts(tokenizer, seq_len).files() if tokenizer else {}).items():
        (draft / name).write_bytes(content)
    ids, generation = token_ids(checkpoint, tokenizer)
    if generation:
        (draft / GENERATION_FILE).write_text(json.dumps(generation, indent=2) + "\n")
    config = checkpoint.manifest.shape.to_hf() | ids
    config["torch_dtype"] = str(dtype).removeprefix("torch.")
    config["max_position_embeddings"] = max(config["max_position_embeddings"], seq_len)
    last = draft / (peft.CONFIG_FILE if adapter else "config.json")
    last.write_text(json.dumps(adapter_config or config, indent=2) + "\n")

    for path in sorted(draft.iterdir(), key=lambda path: path == last):
        path.chmod(last.stat().st_mode)  # safetensors makes its files private.
        path.replace(out / path.name)
    draft.rmdir()


def _check_together(newest: Checkpoint, earlier: Sequence[Checkpoint]) -> None:
    shape = newest.manifest.shape
    for checkpoint in (newest, *earlier):
        manifest, other = checkpoint.manifest, checkpoint.manifest.shape
        if other.weight_shapes() != shape.weight_shapes():
            raise InputError(f"{checkpoint.folder} is of another model than {newest.folder}.")
        if (other.rope_theta, other.rope_scaling) != (shape.rope_theta, shape.rope_scaling):
            raise InputError(
                f"Step {manifest.step} has other RoPE settings than step {newest.manifest.step}, so their mean suits "
                "neither. Lower --average-last, so that it takes only checkpoints from after the change."
            )
        if SpikeWatch(**manifest.watch).in_spike:
            console.warn(f"Step {manifest.step} was saved during a spike of the loss. trainer status lists the others.")


def _fill_with_mean(tensors: dict[str, torch.Tensor], stored: Sequence[Weights]) -> None:
    """Needs two more tensors in memory, however many checkpoints there are. It rounds once, at the end."""
    if len(stored) == 1:
        stored[0].fill(Tile(name, (0,) * values.ndim, values) for name, values in tensors.items())
        return
    for name, values in tensors.items():
        total, term = torch.zeros(values.shape), torch.empty(values.shape)
        for each in stored:
            each.fill([Tile(name, (0,) * values.ndim, term)])
            total += term
        values.copy_(total.div_(len(stored)))


def _write_weights(
    stored: Sequence[Weights], model: ModelShape, folder: Path, dtype: torch.dtype, max_file_bytes: int
) -> None:
    shapes = model.weight_shapes()
    groups: list[list[str]] = []
    room = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * dtype.itemsize
        if size > room:
            groups.append([])
            room = max_file_bytes
        groups[-1].append(name)
        room -= size

    file_of: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = "model.safetensors" if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        tensors = {name: torch.empty(shapes[name], dtype=dtype) for name in names}
        _fill_with_mean(tensors, stored)
        save_file(tensors, folder / file, metadata={"format": "pt"})
        file_of |= dict.fromkeys(names, file)
        del tensors
    if len(groups) > 1:
        total = model.parameter_count * dtype.itemsize
        (folder / INDEX_FILE).write_text(
            json.dumps({"metadata": {"total_size": total}, "weight_map": file_of}, indent=2)
        )
