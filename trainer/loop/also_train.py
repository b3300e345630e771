"""Decides `lora.also_train=auto`, and refuses a LoRA run whose data needs rows that it would leave frozen."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer.checkpoint.origin import Origin
from trainer.config.phases import ALSO_TRAIN_BOTH
from trainer.config.schema import LORA_ALSO_TRAIN
from trainer.data.samples import Samples
from trainer.errors import InputError
from trainer.job import Job
from trainer.loop.model_files import ModelFiles
from trainer.loop.unlearnt_tokens import unlearnt_turn_tokens
from trainer.model.spec import layer_name
from trainer.util import console


@dataclass(frozen=True)
class _Need:
    """Why the adapters alone would give a bad model."""

    cause: str
    effect: str


def choose_also_train(job: Job, origin: Origin, files: ModelFiles, sources: Sequence[Samples]) -> tuple[str, ...]:
    """Returns the whole weights that a new LoRA run from `origin` trains by default."""
    need = _find_need(job, origin, files, sources)
    if need:
        console.say(f"{need.cause}. So the embedding and the head train beside the adapters.")
        return LORA_ALSO_TRAIN
    replaced = origin.adapter.replaced if origin.adapter else frozenset()
    trained_before = {layer_name(job.shape.weights[name]) for name in replaced & job.shape.weights.keys()}
    return tuple(name for name in LORA_ALSO_TRAIN if name in trained_before)


def check_also_train(job: Job, origin: Origin, files: ModelFiles, sources: Sequence[Samples]) -> None:
    """Checks the value that the user has set, or that a branch has from its parent."""
    need = _find_need(job, origin, files, sources)
    if need:
        raise InputError(f"{need.cause}, and {need.effect}. Set {ALSO_TRAIN_BOTH} in a new run, or leave that key out.")


def _find_need(job: Job, origin: Origin, files: ModelFiles, sources: Sequence[Samples]) -> _Need | None:
    shape = job.shape
    has_new_rows = files.new_tokens is not None or files.stored_rows < shape.vocab_size
    if has_new_rows and not shape.trains_vocabulary:
        return _Need("The vocabulary has tokens that the base model lacks", "LoRA would not train the new rows")
    unlearnt = [] if shape.trains_head else unlearnt_turn_tokens(shape, origin.weights, sources, files.contents)
    if unlearnt:
        return _Need(
            cause=f"The answers hold {', '.join(unlearnt)}, which the base model never learnt to write",
            effect="with a frozen head the model would not end its turns",
        )
    return None
