"""Checks the first weights as far as the headers of their files and their manifests tell."""

from collections.abc import Iterator
from pathlib import Path

from entrypoint.checks.finding import Finding
from trainer.checkpoint.locate import holds_checkpoints, newest_folder
from trainer.checkpoint.lora_record import BaseRecord
from trainer.checkpoint.manifest import Manifest
from trainer.model import peft_config, peft_files
from trainer.model.shape import ModelShape
from trainer.model.weight_files import match_tensors
from trainer.storage.folder import open_folder
from trainer.storage.paths import expand_home


def check_origin(name: str, shape: ModelShape) -> Iterator[Finding]:
    """Leaves the hub and S3 to the run. Reading the shape has already compared an adapter with its base's config."""
    folder = Path(name)
    if peft_files.holds_adapter(folder):
        base = name if peft_files.brings_its_base(name, folder) else peft_config.base_name(folder)
        yield Finding("ok", f"The adapter in {name} fits {base}.")
        yield from _check_model(expand_home(base), shape)
    elif folder.is_dir() and holds_checkpoints(name):
        yield from _check_run(name)
    else:
        yield from _check_model(folder, shape)


def _check_model(folder: Path, shape: ModelShape) -> Iterator[Finding]:
    if (folder / "config.json").exists():
        match_tensors(shape, folder, may_grow=True)
        yield Finding("ok", f"{folder} has each of the model's weights, and no other.")


def _check_run(name: str) -> Iterator[Finding]:
    newest = newest_folder(open_folder(name))
    manifest = Manifest.read(newest) if newest else None
    if not (manifest and manifest.base):
        return
    record = BaseRecord.of(manifest)
    place = record.find()
    if place:
        yield Finding("ok", f"The adapters in {name} apply to {place}.")
    else:
        advice = "Export that run with --base, and give the export as model.init_from."
        yield Finding("fail", f"The adapters in {name} need the weights that were in {record.folder}. {advice}")
