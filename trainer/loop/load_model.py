"""Builds a rank's part of the model, and fills it from a checkpoint, pretrained weights or the seed."""

from contextlib import ExitStack
from dataclasses import dataclass

from trainer.backends.base import FROZEN, Backend, TileSource
from trainer.checkpoint.tensors import WEIGHT, StoredTensors, read_index
from trainer.distributed.cpu_group import CpuGroup
from trainer.loop.evaluation_inputs import EvaluationInputs, load_evaluation_inputs
from trainer.loop.first_weights import FirstWeights, find_first_weights, find_frozen_weights
from trainer.loop.model_files import model_files
from trainer.loop.open_run import OpenRun
from trainer.loop.rank_state import Rank
from trainer.loop.turn_tokens import refuse_unlearnt_tokens
from trainer.model.weights import SeededWeights
from trainer.optim.adamw import MOMENTS
from trainer.storage.ranges import reading_among


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    backend: Backend
    files: dict[str, bytes]  # The tokenizer's and the generation config, for the checkpoints. Only rank 0 has them.
    evaluation: EvaluationInputs  # They depend on the model's tokenizer.
    lora_base: dict[str, str] | None  # What a LoRA run's manifest says of the frozen weights.


def load_model(run: OpenRun, rank: Rank, holds: ExitStack, built: Backend | None) -> LoadedModel:
    """All ranks call it. After a rollback it fills the backend that is `built`, which keeps its compiled graphs.

    Another run's checkpoint is kept from being pruned until `holds` is closed.
    """
    job = run.job
    start = run.start
    cpu_group = rank.cpu_group
    first: FirstWeights | None = None
    lora_base = None
    if job.shape.lora:
        first, lora_base = find_frozen_weights(job, start.point.saved, cpu_group, rank.link, holds)
    elif not start.checkpoint:
        first = find_first_weights(job, cpu_group, rank.link, holds)

    files = _checked_model_files(run, first, cpu_group)
    evaluation = cpu_group.on_first(lambda: load_evaluation_inputs(job, run.plan.samples.data, files))

    rank.link.begin("building the model", slow=True)
    workload = job.workload_at(start.progress.step + 1)
    backend = built or rank.groups.build_backend(workload, rank.clock)
    backend.enter(workload)
    backend.load_state(_state_sources(run, first, cpu_group), start.progress)
    cpu_group.barrier()  # Rank 0 has the holds, so it must not go on before all ranks have read.
    return LoadedModel(backend=backend, files=files, evaluation=evaluation, lora_base=lora_base)


def _checked_model_files(run: OpenRun, first: FirstWeights | None, cpu_group: CpuGroup) -> dict[str, bytes]:
    """Returns the files on rank 0, and none elsewhere. All ranks get a refusal."""
    data = run.plan.samples.data
    origin = run.start.folder or (first.folder if first else None)
    files: dict[str, bytes] = {}

    def find_and_check() -> None:
        files.update(model_files(run.job, data, run.start, origin))
        refuse_unlearnt_tokens(run.job.shape, first, run.start, data.training, files)

    cpu_group.on_first(find_and_check)
    return files


def _state_sources(run: OpenRun, first: FirstWeights | None, cpu_group: CpuGroup) -> dict[str, TileSource]:
    """Returns where each kind of tensor comes from: a checkpoint, or else pretrained weights, or else the seed."""
    job = run.job
    seeded = SeededWeights(job.shape, job.config.run.seed, scaled=job.config.model.scaled_init)
    sources: dict[str, TileSource] = {WEIGHT: seeded}
    if first:
        sources[FROZEN if job.shape.lora else WEIGHT] = first.weights
    if first and first.factors:
        sources[WEIGHT] = first.factors

    folder = run.start.folder
    if folder:
        index = cpu_group.on_first(lambda: read_index(folder))
        stored = StoredTensors(folder, index, reading_among(cpu_group.size))
        sources[WEIGHT] = stored
        sources |= {kind: stored.of_kind(kind) for kind in MOMENTS}
    return sources
