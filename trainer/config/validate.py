"""Combinations of keys that cannot work, on any device."""

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.util import console


def check_config(config: Config) -> None:
    data, optim, train = config.data, config.optim, config.train
    if not (config.model.config or config.model.init_from):
        raise InputError("model.config is not set. Give a built-in name such as llama3.1-8b, or a config.json.")
    if data.weights and len(data.weights) != len(data.path):
        raise InputError(
            f"data.weights has {len(data.weights)} values for the {len(data.path)} sources in data.path. "
            "Give one for each."
        )
    if data.val_path and data.val_fraction:
        raise InputError(f"data.val_path and data.val_fraction ({data.val_fraction}) are both set. Choose one.")
    if optim.min_lr is not None and optim.min_lr > optim.lr:
        raise InputError(f"optim.min_lr is {optim.min_lr}, above optim.lr ({optim.lr}). Use at most {optim.lr}.")
    if optim.warmup_steps > train.max_steps:
        console.warn(
            f"optim.warmup_steps ({optim.warmup_steps}) is longer than train.max_steps ({train.max_steps}), "
            "so the learning rate will not reach its peak."
        )
