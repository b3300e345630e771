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
    is_under_way = start.is_resume or bool(start.rollbacks)
    files: ModelFiles | None = None

    def decide() -> tuple[tuple[str, ...], int, Pieces]:
        nonlocal files
        files = model_files(job, data, start, origin)
        also_train = job.config.lora.also_train
        if job.shape.lora and origin:
            if ALSO_TRAIN in job.config.undecided:
                also_train = choose_also_train(job, origin, files, data.training)
            elif not is_under_way:
                check_also_train(job, origin, files, data.training)
        return also_train, files.stored_rows, files.new_tokens.pieces if files.new_tokens else {}

    also_train, stored_rows, pieces = rank.cpu_group.on_first(decide)
    job = replace(job, config=job.config.updated({ALSO_TRAIN: also_train}))
    return OpenModel(job=job, origin=origin, files=files, stored_rows=stored_rows, pieces=pieces)
