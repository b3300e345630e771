"""A checkpoint as a Hugging Face folder, made on the CPU one file at a time."""

import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from trainer.checkpoint.lora_base import whole_weights
from trainer.checkpoint.manifest import MANIFEST, Manifest
from trainer.checkpoint.store import Checkpoint
from trainer.errors import InputError, TrainerError
from trainer.model.growth import Weights
from trainer.model.partition import Tile
from trainer.model.shape import INDEX_FILE, ModelShape
from trainer.model_tokenizer.choice import choose_for_export
from trainer.model_tokenizer.token_ids import token_ids
from trainer.runs.spikes import SpikeWatch
from trainer.tokens.generation import GENERATION_FILE
from trainer.tokens.prompts import for_prompts
from trainer.tokens.tokenizer import Tokenizer, from_files
from trainer.tools import peft
from trainer.tools.model_card import MODEL_CARD, model_card
from trainer.util import console

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_DRAFT = ".partial"  # The files are written into this folder inside `out`, and moved up once all are there.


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
    if out.exists() and any(path.name != _DRAFT for path in out.iterdir()):
        raise InputError(f"{out} already exists and is not empty. Choose another --out, or empty it.")
    asked_for = from_files(tokenizer_files, "--tokenizer") if tokenizer_files else None
    tokenizer = choose_for_export(checkpoint, asked_for)
    adapter_config = peft.adapter_config(checkpoint.manifest, base) if adapter else None
    stored = [] if adapter else whole_weights([checkpoint, *averaged_with], base)
    draft = out / _DRAFT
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

    if tokenizer:
        _write_tokenizer(tokenizer, checkpoint.manifest.longest_seq_len, draft)
    ids = token_ids(checkpoint, tokenizer)
    if ids.generation:
        _write_json(draft / GENERATION_FILE, ids.generation)
    averaged_steps = [each.manifest.step for each in averaged_with]
    (draft / MODEL_CARD).write_text(model_card(checkpoint.manifest, adapter, averaged_steps), encoding="utf-8")
    config_file = draft / (peft.CONFIG_FILE if adapter else "config.json")
    _write_json(config_file, adapter_config or _model_config(checkpoint.manifest, ids.config, dtype))
    _publish(draft, out, last=config_file)


def _check_together(newest: Checkpoint, earlier: Sequence[Checkpoint]) -> None:
    """Refuses checkpoints whose mean would be no sound model, and warns of any that was saved during a spike."""
    newest_shape = newest.manifest.shape
    for checkpoint in (newest, *earlier):
        manifest = checkpoint.manifest
        shape = manifest.shape
        if shape.weight_shapes() != newest_shape.weight_shapes():
            raise InputError(f"{checkpoint.folder} is of another model than {newest.folder}.")
        if shape.rope_theta != newest_shape.rope_theta or shape.rope_scaling != newest_shape.rope_scaling:
            raise InputError(
                f"Step {manifest.step} has other RoPE settings than step {newest.manifest.step}, so their mean suits "
                "neither. Lower --average-last, so that it takes only checkpoints from after the change."
            )
        if SpikeWatch(**manifest.watch).in_spike:
            console.warn(f"Step {manifest.step} was saved during a spike of the loss. trainer status lists the others.")


def _write_tokenizer(tokenizer: Tokenizer, seq_len: int, folder: Path) -> None:
    for name, content in for_prompts(tokenizer, seq_len).files().items():
        (folder / name).write_bytes(content)


def _model_config(manifest: Manifest, ids: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    config = manifest.shape.to_hf() | ids
    config["torch_dtype"] = str(dtype).removeprefix("torch.")
    config["max_position_embeddings"] = max(config["max_position_embeddings"], manifest.longest_seq_len)
    return config


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _publish(draft: Path, out: Path, last: Path) -> None:
    """Moves the draft's files into `out`, and ends with the file `last`."""
    usual_mode = last.stat().st_mode
    others = [path for path in draft.iterdir() if path != last]
    for path in [*others, last]:
        path.chmod(usual_mode)  # safetensors makes its files private.
        path.replace(out / path.name)
    draft.rmdir()


def _write_weights(
    stored: Sequence[Weights], model: ModelShape, folder: Path, dtype: torch.dtype, max_file_bytes: int
) -> None:
    """Writes the mean of the `stored` weights. Only one file's tensors are in memory at a time."""
    shapes = model.weight_shapes()
    groups = _group_into_files(model, dtype, max_file_bytes)
    file_of: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = "model.safetensors" if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        tensors = {name: torch.empty(shapes[name], dtype=dtype) for name in names}
        _fill_with_mean(tensors, stored)
        save_file(tensors, folder / file, metadata={"format": "pt"})
        file_of |= dict.fromkeys(names, file)
        del tensors
    if len(groups) > 1:
        total_bytes = model.parameter_count * dtype.itemsize
        index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _group_into_files(model: ModelShape, dtype: torch.dtype, max_file_bytes: int) -> list[list[str]]:
    """Returns the names of each file's weights, in order. A weight that is larger than a file gets one of its own."""
    groups: list[list[str]] = []
    free_bytes = 0
    for name, shape in model.weight_shapes().items():
        weight_bytes = math.prod(shape) * dtype.itemsize
        if weight_bytes > free_bytes:
            groups.append([])
            free_bytes = max_file_bytes
        groups[-1].append(name)
        free_bytes -= weight_bytes
    return groups


def _fill_with_mean(tensors: dict[str, torch.Tensor], stored: Sequence[Weights]) -> None:
    """Averages the checkpoints, and rounds once at the end. It needs two more tensors, however many there are."""
    if len(stored) == 1:
        stored[0].fill(_whole_tile(name, values) for name, values in tensors.items())
        return
    for name, values in tensors.items():
        total = torch.zeros(values.shape)
        term = torch.empty(values.shape)
        for weights in stored:
            weights.fill([_whole_tile(name, term)])
            total += term
        values.copy_(total.div_(len(stored)))


def _whole_tile(name: str, values: torch.Tensor) -> Tile:
    return Tile(name, (0,) * values.ndim, values)
