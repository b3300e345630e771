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
from trainer.model.growth import Weights
from trainer.model.merging import ContinuedFactors, LoraWeights
from trainer.model.weights import SeededWeights
from trainer.util import console

_BY_EXPORT = "to trainer export --base, and give that export as model.init_from"


@dataclass(frozen=True)
class FirstWeights:
    """Where a start's weights come from, unless its checkpoint has them."""

    trained: Weights
    frozen: Weights | None = None  # Those beneath LoRA's adapters.
    lora_base: dict[str, str] | None = None  # What a manifest says of those.


def open_first_weights(
    job: Job, saved: Manifest | None, cpu_group: CpuGroup, link: RankLink, holds: ExitStack
) -> Origin | None:
    """Opens the pretrained weights, if this start needs any. With a checkpoint, only LoRA does. All ranks call it."""
    name = job.config.model.init_from
    if saved:
        return _frozen_again(job, saved, cpu_group, link, holds) if job.shape.lora else None
    if not name:
        return None
    return open_origin(name, job.shape, RanksReader(job, cpu_group, link, holds, _BY_EXPORT))


def first_weights(
    job: Job, origin: Origin | None, saved: Manifest | None, cpu_group: CpuGroup, link: RankLink
) -> FirstWeights:
    """Says which part each of the opened weights plays. All ranks call it."""
    seeded = SeededWeights(job.shape, job.config.run.seed, scaled=job.config.model.scaled_init)
    if not origin:
        return FirstWeights(seeded)
    lora = job.shape.lora
    if not lora:
        console.say(f"Starting from {_describe(origin)}.")
        return FirstWeights(origin.weights)

    factors: Weights = seeded
    frozen = origin
    if saved:
        checksum = BaseRecord.of(saved).checksum
    else:
        if _continues_adapter(job, origin) and origin.adapter and origin.beneath:
            factors = ContinuedFactors(origin.adapter, seeded, lora.scale)
            frozen = origin.beneath
        checksum = checksum_of(frozen, job.shape, RanksReader(job, cpu_group, link, ExitStack(), _BY_EXPORT))
    cpu_group.on_first(lambda: _keep_checkpoints(frozen, job.config.run.dir, is_new=not saved))
    record = BaseRecord(checksum, frozen.folder.url, frozen.name, merged_adapters=len(frozen.chain) - 1)
    return FirstWeights(LoraWeights(factors, origin.weights, lora.whole), frozen.weights, record.for_manifest())


def _frozen_again(job: Job, saved: Manifest, cpu_group: CpuGroup, link: RankLink, holds: ExitStack) -> Origin:
    """Prefers where the run had them, which needs no hub, and is the same checkpoint of a living run."""
    name = str(job.config.model.init_from)
    reader = RanksReader(job, cpu_group, link, holds, "with model.init_from")
    is_unchanged = cpu_group.broadcast(same_path(name, saved.config["model.init_from"]))
    is_still_there = is_unchanged and BaseRecord.of(saved).find(reader.holds_weights)
    frozen = open_frozen(saved, reader, None if is_still_there else name)
    console.say(f"Adapting {_describe(frozen)}.")
    return frozen


def _continues_adapter(job: Job, origin: Origin) -> bool:
    """Whether a new LoRA run goes on with the origin's adapter. It does so if its own can hold that."""
    obstacle = origin.adapter.why_it_cannot_continue(job.shape) if origin.adapter else None
    if origin.adapter and not obstacle:
        console.say(f"Continuing {_describe(origin)}.")
        return True

    console.say(f"Adapting {_describe(origin)}.")
    if obstacle:
        console.say(
            f"That adapter is merged into the frozen weights, because {obstacle}. "
            "So keep it, and export this run without --adapter."
        )
    return False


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
