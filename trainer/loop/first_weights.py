"""Opens the weights of `model.init_from` on every node, and decides what a LoRA run freezes of them."""

from contextlib import ExitStack
from dataclasses import dataclass

from trainer.checkpoint.lora_base import keep_from_pruning
from trainer.checkpoint.lora_record import BaseRecord
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.origin import Origin, checksum_of, open_frozen, open_origin
from trainer.config.load import same_path
from trainer.distributed.control import RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError
from trainer.job import Job
from trainer.loop.ranks_reader import RanksReader
from trainer.model.growth import GrownWeights, Weights, mean_rows
from trainer.model.merging import ContinuedFactors
from trainer.model.weights import SeededWeights
from trainer.storage.folder import Folder
from trainer.util import console

_BY_EXPORT = "to trainer export --base, and give that export as model.init_from"


@dataclass(frozen=True)
class FirstWeights:
    folder: Folder  # Has the tokenizer and the generation config.
    weights: Weights  # With LoRA: those that are frozen.
    factors: Weights | None = None  # LoRA's own first values, where the run continues an adapter.


def find_first_weights(job: Job, cpu_group: CpuGroup, link: RankLink, holds: ExitStack) -> FirstWeights | None:
    """Returns the pretrained weights, if the run has any. All ranks call it."""
    name = job.config.model.init_from
    if not name:
        return None
    origin = open_origin(name, job.shape, RanksReader(job, cpu_group, link, holds, _BY_EXPORT))
    console.say(f"Starting from {_describe(origin)}.")

    rows = origin.vocab_size
    if rows == job.shape.vocab_size:
        return FirstWeights(origin.files, origin.weights)
    console.say(f"Growing the vocabulary from {rows:,} to {job.shape.vocab_size:,} ids. New rows begin at the mean.")
    means = cpu_group.on_first(lambda: mean_rows(origin.weights, job.shape, rows))
    return FirstWeights(origin.files, GrownWeights(origin.weights, rows, means))


def find_frozen_weights(
    job: Job, saved: Manifest | None, cpu_group: CpuGroup, link: RankLink, holds: ExitStack
) -> tuple[FirstWeights, dict[str, str]]:
    """Returns the weights beneath LoRA's adapters, and what a manifest says of them. All ranks call it."""
    if saved:
        frozen = _frozen_again(job, saved, cpu_group, link, holds)
        first = FirstWeights(frozen.files, frozen.weights)
        checksum = BaseRecord.of(saved).checksum
    else:
        reader = RanksReader(job, cpu_group, link, holds, _BY_EXPORT)
        origin = open_origin(str(job.config.model.init_from), job.shape, reader)
        frozen, first = _split_for_lora(job, origin)
        checksum = checksum_of(frozen, job.shape, reader)
    cpu_group.on_first(lambda: _keep_checkpoints(frozen, job.config.run.dir, is_new=not saved))
    record = BaseRecord(checksum, frozen.folder.url, frozen.name, merged_adapters=len(frozen.chain) - 1)
    return first, record.for_manifest()


def _frozen_again(job: Job, saved: Manifest, cpu_group: CpuGroup, link: RankLink, holds: ExitStack) -> Origin:
    """Prefers where the run had them, which needs no hub, and is the same checkpoint of a living run."""
    name = str(job.config.model.init_from)
    reader = RanksReader(job, cpu_group, link, holds, "with model.init_from")
    is_unchanged = cpu_group.broadcast(same_path(name, saved.config["model.init_from"]))
    is_still_there = is_unchanged and BaseRecord.of(saved).find(reader.holds_weights)
    frozen = open_frozen(saved, reader, None if is_still_there else name)
    console.say(f"Adapting {_describe(frozen)}.")
    return frozen


def _split_for_lora(job: Job, origin: Origin) -> tuple[Origin, FirstWeights]:
    """Returns what a new run freezes, and its first weights. It continues an adapter if its own can hold that."""
    lora = job.shape.lora
    assert lora
    if origin.vocab_size != job.shape.vocab_size:
        raise InputError(
            f"{origin.name} has {origin.vocab_size:,} ids, and LoRA would not train the new rows of a larger "
            "vocabulary."
        )
    obstacle = origin.adapter.why_it_cannot_continue(job.shape) if origin.adapter else None
    if origin.adapter and origin.beneath and not obstacle:
        console.say(f"Continuing {_describe(origin)}.")
        fresh = SeededWeights(job.shape, job.config.run.seed, scaled=False)
        factors = ContinuedFactors(origin.adapter, fresh, lora.scale)
        return origin.beneath, FirstWeights(origin.files, origin.beneath.weights, factors)

    console.say(f"Adapting {_describe(origin)}.")
    if obstacle:
        console.say(
            f"That adapter is merged into the frozen weights, because {obstacle}. "
            "So keep it, and export this run without --adapter."
        )
    return origin, FirstWeights(origin.files, origin.weights)


def _keep_checkpoints(frozen: Origin, run_dir: str, is_new: bool) -> None:
    """Keeps another run from pruning the checkpoints that hold the frozen weights."""
    for checkpoint in (each.checkpoint for each in frozen.chain):
        if not checkpoint or checkpoint.manifest.milestone:
            continue
        try:
            note = keep_from_pruning(checkpoint, run_dir)
        except OSError as error:
            is_finished = checkpoint.manifest.step >= checkpoint.manifest.run_config.train.max_steps
            if is_new and not is_finished:
                raise InputError(
                    f"LoRA needs {checkpoint.folder} for good, but cannot keep its run from pruning it: {error}. "
                    "Export that checkpoint, and give the export as model.init_from."
                ) from error
        else:
            console.say(f"The adapters need {checkpoint.folder}, so pruning spares it until you delete {note}.")


def _describe(origin: Origin) -> str:
    if origin.beneath:
        return f"the adapter in {origin.name}, on {_describe(origin.beneath)}"
    return f"the weights in {origin.name}"
