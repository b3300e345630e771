"""What `eval` and `generate` are given: a run, a checkpoint, or the folder or hub id of a model or an adapter."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from entrypoint.commands.one_run import url_of_one_run
from trainer.checkpoint.locate import find_checkpoint
from trainer.checkpoint.store import Checkpoint
from trainer.checkpoint.upgrade import has_chosen_its_mask
from trainer.config import sources
from trainer.config.interpolation import escape
from trainer.config.load import absolute, load_config
from trainer.config.phases import MASK, config_at
from trainer.config.schema import Config, ModelConfig
from trainer.errors import InputError
from trainer.model import peft_config, peft_files, published
from trainer.model.hf_config import read_config, resolve_shape
from trainer.model.shape import ModelShape
from trainer.storage import hub
from trainer.storage.folder import Folder, open_folder
from trainer.storage.paths import expand_home

if TYPE_CHECKING:
    from trainer.model.llama import Llama


@dataclass(frozen=True)
class Trained:
    """A model that has been found, and whose weights are not loaded yet."""

    origin: Checkpoint | Path
    folder: Folder  # Has the tokenizer and the generation config.
    shape: ModelShape
    config: Config  # The run's own, under the command line's changes.
    given_keys: frozenset[str]  # The keys of those changes.
    base: str | None = None  # Where the weights beneath its adapters now are.

    @classmethod
    def find(cls, options: argparse.Namespace) -> "Trained":
        later = sources.from_file(sources.find_config(options.config)) if options.config else []
        later += sources.from_environment(os.environ) + sources.from_arguments(options.settings)
        given_keys = frozenset(setting.key for setting in later)
        local = expand_home(options.run)
        if hub.is_hub_id(options.run) or any((local / name).exists() for name in published.CONFIG_FILES):
            return cls._published(options.run, base_of(options), load_config("default", later), given_keys)
        checkpoint = find_checkpoint(url_of_one_run(options.run))
        config = load_config("default", _settings_of(checkpoint, options.run, later) + later)
        return cls(checkpoint, checkpoint.folder, checkpoint.manifest.shape, config, given_keys, base_of(options))

    @classmethod
    def _published(cls, name: str, base: str | None, config: Config, given_keys: frozenset[str]) -> "Trained":
        """Finds a model or an adapter in Hugging Face's format."""
        path = published.locate("The model", name)
        files = open_folder(path)
        if not peft_files.holds_adapter(path):
            if base:
                raise InputError(f"--base is for LoRA's adapters, and {name} holds all of its weights.")
        elif base or not peft_files.brings_its_base(name, path):
            base_key = "--base" if base else published.base_key(name)
            base_folder = published.locate(base_key, base or peft_config.base_name(path))
            files = peft_files.files_of(path, open_folder(base_folder))
            base = str(base_folder.absolute())
        content = read_config("model.init_from", str(path), base=base)
        shape = resolve_shape(ModelConfig(None, str(path), config.model.overrides), saved=content)
        return cls(path, files, shape, config, given_keys, base)

    def load(self, seq_len: int) -> "Llama":
        from trainer.tools.inference import load_model  # Imports torch, so bad arguments are refused first.

        cpu_only = self.config.parallel.device == "cpu"
        return load_model(self.shape, self.origin, seq_len, cpu_only, self.config.train.precision, self.base)


def _settings_of(checkpoint: Checkpoint, run: str, later: list[sources.Setting]) -> list[sources.Setting]:
    """Returns the settings that `eval` uses, as they were at a checkpoint's step. The `later` ones will follow."""
    manifest = checkpoint.manifest
    used = Config().select("used_by_eval")
    at_its_step = config_at(manifest.run_config, manifest.step)
    saved = {key: value for key, value in at_its_step.flat().items() if key in used}
    if not has_chosen_its_mask(manifest) and not saved[MASK]:
        del saved[MASK]
    for paths, names in (("data.path", "data.names"), ("data.val_path", "data.val_names")):
        if any(setting.key == paths for setting in later):  # The run's names are for other sources.
            del saved[names]
    if Path(run, "config.yaml").exists() and Path(run, "data").is_dir():
        saved["run.dir"] = run  # It may have been moved.
    return sources.from_mapping({key: escape(value) for key, value in saved.items()}, "the checkpoint")


def base_of(options: argparse.Namespace) -> str | None:
    """Returns --base as a hub id or an absolute path."""
    name = options.base
    return absolute(name) if name and not hub.is_hub_id(name) else name
