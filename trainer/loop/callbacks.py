"""Makes the Lightning callbacks that `train.callbacks` names, and carries their state through checkpoints."""

import inspect
import io
import pickle
import pkgutil
from typing import Any

import torch

from trainer.checkpoint.resume import FoundStart
from trainer.config.callback_entries import CLASS_PATH, INIT_ARGS, typed_argument
from trainer.config.schema import Config
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError
from trainer.lightning import RIVAL_CALLBACKS, Callback, overridden_hooks

STATE_FILE = "callbacks.pt"
# The backends run the backward pass and the update, and the trainer evaluates and saves, all without Lightning.
_HOOKS_NEVER_CALLED = (
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "on_save_checkpoint",
    "on_load_checkpoint",
    "on_validation_batch_start",
    "on_validation_batch_end",
)


def load_callbacks(config: Config, start: FoundStart, cpu_group: CpuGroup) -> list[Callback]:
    """Makes this rank's callbacks. On a resume, each gets the state that rank 0's had. All ranks call it.

    Only this job's own config says what to import. A checkpoint's never does.
    """
    if not config.train.callbacks:
        return []
    callbacks: list[Callback] = []
    cpu_group.on_each(lambda: callbacks.extend(map(_make, config.train.callbacks)))
    cpu_group.on_each(lambda: _check_state(callbacks))

    folder = start.folder
    if start.is_resume and folder and start.checkpoint and STATE_FILE in start.checkpoint.manifest.files:
        stored = cpu_group.on_first(lambda: folder.read(STATE_FILE))
        states = _read_states(stored or b"", f"{folder}/{STATE_FILE}")
        for callback in callbacks:
            if callback.state_key in states:
                callback.load_state_dict(states[callback.state_key])
    return callbacks


def callback_files(callbacks: list[Callback]) -> dict[str, bytes]:
    """Returns the file with the callbacks' state, if any has some."""
    states = {callback.state_key: callback.state_dict() for callback in callbacks}
    states = {key: state for key, state in states.items() if state}
    if not states:
        return {}
    content = io.BytesIO()
    torch.save(states, content)
    return {STATE_FILE: content.getvalue()}


def _read_states(content: bytes, name: str) -> dict[str, Any]:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)  # That runs no code.
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{name} holds more than tensors, numbers, text, lists and dicts, which is all that a resume loads."
        ) from error


def _check_state(callbacks: list[Callback]) -> None:
    """Refuses at the start a state that a resume could not load."""
    for callback in callbacks:
        for content in callback_files([callback]).values():
            _read_states(content, f"The state_dict of {type(callback).__name__}, in train.callbacks,")


def _make(entry: dict[str, Any]) -> Callback:
    path = entry[CLASS_PATH]
    callback_class = _import(path)
    if issubclass(callback_class, RIVAL_CALLBACKS):
        raise InputError(
            f"train.callbacks names {path}, but the trainer itself saves, shows progress and updates the weights. "
            "Leave it out."
        )

    signature = inspect.signature(callback_class)
    arguments = {
        name: typed_argument(value, signature.parameters.get(name)) for name, value in entry[INIT_ARGS].items()
    }
    try:
        callback = callback_class(**arguments)
    except Exception as error:  # The class is the user's, and may refuse its arguments in any way.
        raise InputError(f"train.callbacks names {path}, which cannot be made from its {INIT_ARGS}: {error}") from error

    unused_hooks = overridden_hooks(callback, _HOOKS_NEVER_CALLED)
    if unused_hooks:
        raise InputError(
            f"train.callbacks names {path}, but the trainer never calls its {', '.join(unused_hooks)}. "
            "docs/python.md lists the hooks that it calls."
        )
    return callback


def _import(path: str) -> type[Callback]:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"train.callbacks names {path}, which cannot be imported: {error}. "
            "Install its module on every node, or add its folder to PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Callback)):
        raise InputError(f"train.callbacks names {path}, which is no subclass of pytorch_lightning.Callback.")
    return found
