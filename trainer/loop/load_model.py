"""Builds a rank's part of the model, and fills it from a checkpoint, pretrained weights or the seed."""

from dataclasses import dataclass, replace

from trainer.backends.base import FROZEN, Backend, TileSource
from trainer.checkpoint.tensors import WEIGHT, StoredTensors, read_index
from trainer.config.validate import evaluates
from trainer.distributed.cpu_group import CpuGroup
from trainer.evaluation.changes import Baselines
from trainer.job.optimizer_state import STATE_KINDS
from trainer.loop.base_scores import BaseScorer
from trainer.loop.evaluation_inputs import EvaluationInputs, load_base_tasks, load_evaluation_inputs
from trainer.loop.first_weights import FirstWeights, first_weights
from trainer.loop.open_model import OpenModel
from trainer.loop.open_run import OpenRun
from trainer.loop.rank_state import Rank
from trainer.loop.s3_feed import S3Feed
from trainer.loop.train_step import TrainStep
from trainer.model.growth import GrownWeights, mean_rows
from trainer.storage.ranges import reading_among
from trainer.util import console
from trainer.util.plural import count_of


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    backend: Backend
    files: dict[str, bytes]  # The tokenizer's and the generation config, for the checkpoints. Only rank 0 has them.
    evaluation: EvaluationInputs  # They depend on the model's tokenizer.
    lora_base: dict[str, str] | None  # What a LoRA run's manifest says of the frozen weights.
    base_scores: Baselines  # Where this start has given the model new tokens.


def load_model(run: OpenRun, opened: OpenModel, rank: Rank, built: Backend | None) -> LoadedModel:
    """All ranks call it. After a rollback it fills the backend that is `built`, which keeps its compiled graphs."""
    job = run.job
    start = run.start
    cpu_group = rank.cpu_group
    first = first_weights(job, opened.origin, start.point.saved, cpu_group, rank.link)
    files = opened.files.contents if opened.files else {}
    evaluation = cpu_group.on_first(lambda: load_evaluation_inputs(job, run.plan.samples.data, files))
    sources = _state_sources(run, first, cpu_group)
    grown = _grown(sources[WEIGHT], opened, cpu_group)

    rank.link.begin("building the model", slow=True)
    workload = job.workload_at(start.progress.step + 1)
    backend = built or rank.groups.build_backend(workload, rank.clock)
    backend.enter(workload)
    backend.load_state(sources | {WEIGHT: grown or sources[WEIGHT]}, start.progress)

    # So far the model is the base, with any further rows at the mean. It is scored so, and then gets its new rows.
    base_scores: Baselines = {}
    if grown and opened.pieces:
        if job.config.eval.at_start:
            base_scores = _score_base(run, opened, evaluation, backend, rank)
        elif not evaluates(workload.config):
            console.warn("Nothing will show whether the model beats its base. Set data.val_fraction or data.val_path.")
        console.say(f"The rows of {count_of(len(opened.pieces), 'new token')} begin from those of their old pieces.")
        backend.load_vocabulary(replace(grown, pieces=opened.pieces))
    cpu_group.barrier()  # Rank 0 keeps other runs from pruning what is read, so it must not go on before all have read.
    return LoadedModel(
        backend=backend, files=files, evaluation=evaluation, lora_base=first.lora_base, base_scores=base_scores
    )


def _state_sources(run: OpenRun, first: FirstWeights, cpu_group: CpuGroup) -> dict[str, TileSource]:
    """Returns where each kind of tensor comes from: a checkpoint, or else the first weights."""
    sources: dict[str, TileSource] = {WEIGHT: first.trained}
    if first.frozen:
        sources[FROZEN] = first.frozen

    folder = run.start.folder
    if folder:
        index = cpu_group.on_first(lambda: read_index(folder))
        stored = StoredTensors(folder, index, reading_among(cpu_group.size))
        sources[WEIGHT] = stored
        sources |= {kind: stored.of_kind(kind) for kind in STATE_KINDS}
    return sources


def _grown(stored: TileSource, opened: OpenModel, cpu_group: CpuGroup) -> GrownWeights | None:
    """Returns the base's own weights with room for the new tokens, or None if there are none."""
    shape = opened.job.shape
    rows = opened.stored_rows
    if rows < shape.vocab_size:
        console.say(f"Growing the vocabulary from {rows:,} to {shape.vocab_size:,} ids.")
    elif not opened.pieces:
        return None
    if not opened.pieces:
        console.say("No tokenizer tells what the new ids stand for, so their rows begin at the mean of all rows.")
    return GrownWeights(stored, rows, cpu_group.on_first(lambda: mean_rows(stored, shape, rows)))


def _score_base(
    run: OpenRun, opened: OpenModel, evaluation: EvaluationInputs, backend: Backend, rank: Rank
) -> Baselines:
    step = run.start.progress.step
    workload = run.job.workload_at(step + 1)
    console.say("Evaluating the base model with its own tokenizer. All later scores are compared with that.")
    rank.link.begin("evaluating the base model", slow=True)
    new_tokens = opened.files.new_tokens if opened.files else None
    base_tasks = rank.cpu_group.on_first(lambda: load_base_tasks(workload, new_tokens))
    data = run.plan.samples.data
    scorer = BaseScorer(
        train_step=TrainStep(backend, rank.groups, rank.clock, rank.link.beat),
        workload=workload,
        pieces=opened.pieces,
        extra_ids=range(opened.stored_rows, workload.shape.vocab_size),
        feed=S3Feed.for_data(data, rank.groups, rank.link, by_replica=False),
        is_stopped=rank.any_has_a_stop_signal,
    )
    return scorer.baselines(data.at(step + 1).held_out, evaluation, base_tasks, step)
