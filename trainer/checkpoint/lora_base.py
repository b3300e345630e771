"""The frozen weights beneath a LoRA run. Its checkpoints hold only the adapters, and name these by a checksum."""

import hashlib
import json

from trainer.checkpoint import readers
from trainer.checkpoint.lora_record import BaseRecord
from trainer.checkpoint.origin import Reader, open_frozen
from trainer.checkpoint.store import Checkpoint
from trainer.checkpoint.tensors import StoredTensors
from trainer.errors import InputError
from trainer.model.adapter import Adapter
from trainer.model.growth import Weights
from trainer.model.merging import MergedWeights

_NEVER_EXPIRES = 1e18  # As the time at which a reader's note was renewed.


def whole_weights(checkpoints: list[Checkpoint], base_name: str | None = None) -> list[Weights]:
    """Returns the weights of one run's checkpoints, with any adapters merged in. `base_name` overrides their base."""
    newest = checkpoints[0]
    if not newest.manifest.base:
        if base_name:
            raise InputError(f"--base is for a run with LoRA, and {newest.folder} holds all of its weights.")
        return [StoredTensors(each.folder) for each in checkpoints]

    frozen = open_frozen(newest.manifest, Reader("--base"), base_name)
    merged: list[Weights] = []
    for each in checkpoints:
        if not each.manifest.base or BaseRecord.of(each.manifest).checksum != BaseRecord.of(newest.manifest).checksum:
            raise InputError(f"{each.folder} has other frozen weights than {newest.folder}.")
        adapter = Adapter.of_a_run(StoredTensors(each.folder), each.manifest.shape)
        merged.append(MergedWeights(frozen.weights, adapter))
    return merged


def keep_from_pruning(base: Checkpoint, run_dir: str) -> str:
    """Leaves a reader's note that never expires, since a LoRA run needs its base for good. Returns the note's path."""
    name = f"{readers.NOTE}lora_{hashlib.sha256(run_dir.encode()).hexdigest()[:12]}"
    base.folder.write(name, json.dumps({"base_of": run_dir, "renewed_at": _NEVER_EXPIRES}).encode())
    return f"{base.folder}/{name}"
