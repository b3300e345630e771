"""A LoRA checkpoint as the two files that PEFT and vLLM load."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trainer.checkpoint.locate import holds_checkpoints
from trainer.checkpoint.lora_record import BaseRecord
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.origin import Reader, open_frozen
from trainer.checkpoint.store import Checkpoint
from trainer.checkpoint.tensors import StoredTensors
from trainer.config.schema import LORA_ALSO_TRAIN, ModelConfig
from trainer.errors import InputError
from trainer.model import peft_config, peft_files
from trainer.model.hf_config import resolve_shape
from trainer.model.partition import Tile
from trainer.model.shape import LABEL_FIELDS, ModelShape
from trainer.model.spec import EMBEDDING, HEAD, layer_name
from trainer.storage import hub
from trainer.util import console

CONFIG_FILE = peft_config.CONFIG_FILE
_CHECKPOINT_NAME = "step-" + "[0-9]" * 8
_EXPORT_MERGED = "Export without --adapter"


def write_adapter(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> None:
    """Writes the adapters' weights under the names that PEFT gives them."""
    tensors = {name: torch.empty(each.shape, dtype=dtype) for name, each in checkpoint.manifest.shape.trained.items()}
    StoredTensors(checkpoint.folder).fill(Tile(name, (0, 0), values) for name, values in tensors.items())
    if checkpoint.manifest.shape.tie_word_embeddings and EMBEDDING in tensors:
        tensors[HEAD] = tensors[EMBEDDING].clone()  # PEFT wants both names, also where it keeps them tied.
    named = {f"{peft_files.PREFIX}{name}": values for name, values in tensors.items()}
    save_file(named, folder / peft_files.WEIGHTS_FILE, metadata={"format": "pt"})


def adapter_config(manifest: Manifest, base: str | None) -> dict[str, Any]:
    """Returns adapter_config.json. Refuses adapters with which PEFT would give another model than the run's."""
    lora = manifest.shape.lora
    assert lora
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _base_for_peft(manifest, base),
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "target_modules": list(lora.targets),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        **_saved_modules(manifest.shape),
    }


def _saved_modules(shape: ModelShape) -> dict[str, Any]:
    """Returns the settings for the weights of `lora.also_train`."""
    assert shape.lora
    if not shape.lora.whole:
        return {}
    if shape.tie_word_embeddings:
        return {"modules_to_save": list(LORA_ALSO_TRAIN), "ensure_weight_tying": True}
    return {"modules_to_save": [layer_name(shape.weights[name]) for name in shape.lora.whole]}


def _base_for_peft(manifest: Manifest, given: str | None) -> str:
    """Returns the name of the base model for PEFT's config.

    The base need not be on this machine, since the adapters may be served on another. If it is here, it is checked.
    """
    record = BaseRecord.of(manifest)
    if record.merged_adapters:
        raise InputError(
            f"--adapter cannot give this run's model, because the adapter in {record.name} is merged into its frozen "
            f"weights. {_EXPORT_MERGED}."
        )
    name = given or record.name
    folder = given or record.folder
    if holds_checkpoints(folder) or Path(folder).match(_CHECKPOINT_NAME):
        raise InputError(
            f"--adapter needs a base that PEFT can load, and {folder} is a checkpoint. "
            "Export that checkpoint too, and name its export with --base."
        )
    if peft_files.holds_adapter(Path(folder)):
        raise InputError(
            f"--adapter needs a base that holds no adapter, and {folder} holds one, which PEFT would load too. "
            f"{_EXPORT_MERGED}, or name the model alone with --base."
        )

    is_here = Path(folder, "config.json").exists()
    if is_here and given:
        open_frozen(manifest, Reader("--base"), given)
    if is_here or _may_have_changed_config(manifest):
        _require_same_config(manifest, folder if is_here else name)
    if not (is_here or given or hub.is_hub_id(name)):
        console.warn(f"The adapter names {name} as its base, which is not on this machine. --base names another place.")
    return name


def _may_have_changed_config(manifest: Manifest) -> bool:
    """Whether the run's model may compute otherwise than its base, through an override or a later phase."""
    overridden = manifest.run_config.model.overrides.keys() - set(LABEL_FIELDS)
    return bool(overridden) or _computing_settings(manifest.first_shape) != _computing_settings(manifest.shape)


def _computing_settings(shape: ModelShape) -> dict[str, Any]:
    """Returns the settings that decide what the base's weights compute."""
    return {name: value for name, value in shape.settings().items() if name not in (*LABEL_FIELDS, "lora")}


def _require_same_config(manifest: Manifest, base: str) -> None:
    advice = f"{_EXPORT_MERGED}, or give --base a copy of the base whose config.json is like the run's."
    if not (hub.is_hub_id(base) or Path(base).exists()):
        raise InputError(f"--adapter cannot carry the run's changes to the config of {base}. {advice}")
    trained = _computing_settings(manifest.shape)
    of_base = _computing_settings(resolve_shape(ModelConfig(init_from=base)))
    # An adapter that brings both the embedding and the head decides their size, and whether they are one.
    brought = ("vocab_size", "tie_word_embeddings") if manifest.shape.trains_vocabulary else ()
    for name in sorted(trained.keys() - set(brought)):
        if trained[name] != of_base[name]:
            raise InputError(
                f"--adapter cannot carry a config, and {name} is {trained[name]} in the run, but {of_base[name]} in "
                f"{base}. {advice}"
            )
