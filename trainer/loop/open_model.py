"""Opens what a start takes from a model, before anything is built: its weights, its tokenizer, and what LoRA trains."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from trainer.checkpoint.origin import Origin
from trainer.checkpoint.resume import FoundStart
from trainer.config.phases import ALSO_TRAIN
from trainer.data.run_data import RunData
from trainer.job import Job
from trainer.loop.also_train import check_also_train, choose_also_train
from trainer.loop.first_weights import open_first_weights
from trainer.loop.model_files import ModelFiles, model_files
from trainer.loop.outages import waiting_out_an_outage
from trainer.loop.rank_state import Rank
from trainer.model_tokenizer.new_tokens import Pieces


@dataclass(frozen=True, kw_only=True)
class OpenModel:
    job: Job  # With `lora.also_train` decided.
    origin: Origin | None  # The pretrained weights, if this start needs any.
    files: ModelFiles | None  # Only rank 0 has them.
    stored_rows: int  # How many ids the weights have that this start loads.
    pieces: Pieces  # Of the tokens that those have never seen.


def open_model(job: Job, data: RunData, start: FoundStart, rank: Rank, holds: ExitStack) -> OpenModel:
    """All ranks call it, and all get any refusal. Another run's checkpoint is not pruned until `holds` is closed."""
    origin = open_first_weights(job, start.point.saved, rank.cpu_group, rank.link, holds)
    files: ModelFiles | None = None  # They are large, so they stay on rank 0.

    def decide() -> _Decisions:
        nonlocal files
        files = model_files(job, data, start, origin)
        pieces = files.new_tokens.pieces if files.new_tokens else {}
        return _Decisions(_also_train(job, data, start, origin, files), files.stored_rows, pieces)

    decided = waiting_out_an_outage(lambda: rank.cpu_group.on_first(decide), job, rank)
    job = replace(job, config=job.config.updated({ALSO_TRAIN: decided.also_train}))
    return OpenModel(job=job, origin=origin, files=files, stored_rows=decided.stored_rows, pieces=decided.pieces)


@dataclass(frozen=True)
class _Decisions:
    """What rank 0 tells the others."""

    also_train: tuple[str, ...]
    stored_rows: int
    pieces: Pieces


def _also_train(
    job: Job, data: RunData, start: FoundStart, origin: Origin | None, files: ModelFiles
) -> tuple[str, ...]:
    if not (job.shape.lora and origin):
        return job.config.lora.also_train
    if ALSO_TRAIN in job.config.undecided:
        return choose_also_train(job, origin, files, data.training)
    is_under_way = start.is_resume or bool(start.rollbacks)
    if not is_under_way:
        check_also_train(job, origin, files, data.training)
    return job.config.lora.also_train
