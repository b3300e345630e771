"""What `eval` and `generate` are given: a run, a checkpoint, or a Hugging Face folder or hub id."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.checkpoint.locate import find_checkpoint
from trainer.checkpoint.store import Checkpoint
from trainer.checkpoint.upgrade import has_chosen_its_mask
from trainer.config import sources
from trainer.config.interpolation import escape
from trainer.config.load import absolute, load_config
from trainer.config.schema import Config, ModelConfig
from trainer.config.stages import MASK, stages_from
from trainer.errors import InputError
from trainer.model import published
from trainer.model.hf_config import resolve_shape
from trainer.model.shape import ModelShape
from trainer.util import hub
from trainer.util.paths import expand_home
from trainer.util.storage import Folder, open_folder

if TYPE_CHECKING:
    from trainer.model.llama import Llama


@dataclass(frozen=True)
class Trained:
    origin: Checkpoint | Path
    shape: ModelShape
    config: Config  # The run's own, under the command line's changes.
    base: str | None = None  # Where the weights beneath its adapters now are.

    @classmethod
    def find(cls, options: argparse.Namespace) -> "Trained":
        later = sources.from_file(sources.find_config(options.config)) if options.config else []
        later += sources.from_environment(os.environ) + sources.from_arguments(options.settings)
        if hub.is_hub_id(options.run) or (expand_home(options.run) / "config.json").exists():
            if base_of(options):
                raise InputError(f"--base is for a run with LoRA, and {options.run} holds all of its weights.")
            folder = published.locate("The model", options.run)
            config = load_config("default", later)
            return cls(folder, resolve_shape(ModelConfig(None, str(folder), config.model.overrides)), config)
        checkpoint = find_checkpoint(absolute(options.run))
        used = Config().select("used_by_eval")
        stage = stages_from(checkpoint.manifest.run_config, checkpoint.manifest.step)[0]
        saved = {key: value for key, value in stage.config.flat().items() if key in used}
        if not has_chosen_its_mask(checkpoint.manifest) and not saved[MASK]:
            del saved[MASK]
        for paths, names in (("data.path", "data.names"), ("data.val_path", "data.val_names")):
            if any(setting.key == paths for setting in later):  # The run's names are for other sources.
                del saved[names]
        if Path(options.run, "config.yaml").exists() and Path(options.run, "data").is_dir():
            saved["run.dir"] = options.run  # It may have been moved.
        settings = sources.from_mapping({key: escape(value) for key, value in saved.items()}, "the checkpoint")
        config = load_config("default", settings + later)
        return cls(checkpoint, checkpoint.manifest.shape, config, base_of(options))

    @property
    def folder(self) -> Folder:
        return open_folder(self.origin) if isinstance(self.origin, Path) else self.origin.folder

    def load(self, seq_len: int) -> "Llama":
        from trainer.tools.inference import load_model  # Imports torch, so bad arguments are refused first.

        cpu_only = self.config.parallel.device == "cpu"
        return load_model(self.shape, self.origin, seq_len, cpu_only, self.config.train.precision, self.base)


def base_of(options: argparse.Namespace) -> str | None:
    name = options.base
    return absolute(name) if name and not hub.is_hub_id(name) else name
