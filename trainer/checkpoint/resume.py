"""Decides where a start begins: at the run's newest checkpoint, at another run's, or at step 0."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import FILE_DIGESTS, DamagedError, Manifest
from trainer.checkpoint.phase_checks import refuse_dropped_stages, require_same_stages
from trainer.checkpoint.rollbacks import Rollback, read_rollbacks
from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.store import Checkpoint, CheckpointStore, newest_sound, open_checkpoint, open_held
from trainer.checkpoint.upgrade import upgraded_identity
from trainer.config.load import same_path
from trainer.config.phases import config_at
from trainer.config.schema import Config
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError
from trainer.job import Job
from trainer.model.shape import LABEL_FIELDS
from trainer.runs.folder import RunFolder, holds_a_sweep
from trainer.runs.progress import Progress
from trainer.storage.folder import Folder, open_folder
from trainer.storage.ranges import SMALL, reading_among
from trainer.util import console

ChangedFile = Callable[[Any], str | None]  # `Corpus.changed_file`.


@dataclass(frozen=True)
class FoundStart:
    """The checkpoint that a start has found and verified, if any, with the run's rollbacks."""

    checkpoint: Checkpoint | None = None
    progress: Progress = field(default_factory=Progress)
    is_branch: bool = False
    damaged_steps: list[int] = field(default_factory=list)
    rollbacks: list[Rollback] = field(default_factory=list)  # All of the run's.

    @property
    def folder(self) -> Folder | None:
        return self.checkpoint.folder if self.checkpoint else None

    @property
    def is_resume(self) -> bool:
        """Whether the checkpoint is the run's own."""
        return self.checkpoint is not None and not self.is_branch

    @property
    def point(self) -> StartPoint:
        saved = self.checkpoint.manifest if self.checkpoint else None
        return StartPoint(saved, self.is_branch, self.pending_rollbacks)

    @property
    def rollback_count(self) -> int:
        """The checkpoint counts them too, since it may have been copied without their records."""
        return max([self._rollbacks_before_the_save, *(rollback.number for rollback in self.rollbacks)])

    @property
    def pending_rollbacks(self) -> list[Rollback]:
        """Those that were decided after the checkpoint was saved."""
        return [rollback for rollback in self.rollbacks if rollback.number > self._rollbacks_before_the_save]

    @property
    def _rollbacks_before_the_save(self) -> int:
        return self.checkpoint.manifest.rollbacks if self.checkpoint and not self.is_branch else 0


def locate_start(job: Job, cpu_group: CpuGroup, holds: ExitStack) -> FoundStart:
    """Finds the checkpoint to go on from. All ranks call it, and get the same answer.

    Another run's checkpoint is kept from being pruned until `holds` is closed.
    """
    config = job.config
    store = CheckpointStore(open_folder(config.checkpoint.dir))
    run = RunFolder(config.run.dir)
    resume = cpu_group.broadcast(config.checkpoint.resume)
    if resume == "never":
        cpu_group.on_first(lambda: _require_no_run(store, run))

    rollbacks = cpu_group.on_first(lambda: read_rollbacks(store.root))
    own, damaged = newest_sound(store, lambda folder: verify_together(folder, cpu_group), cpu_group.on_first)
    if own:
        if resume != "auto":
            _require_same_run(config, resume, own, store)
        return FoundStart(own, own.manifest.progress, damaged_steps=damaged, rollbacks=rollbacks)

    cpu_group.on_first(lambda: _require_no_sweep(store))
    start = FoundStart() if resume in ("auto", "never") else _branch(open_folder(resume), cpu_group, holds)
    cpu_group.on_first(lambda: _require_no_lost_checkpoints(store, run, rollbacks, start.progress.step))
    return replace(start, rollbacks=rollbacks)


def check_start(
    job: Job,
    start: FoundStart,
    identity: dict[str, Any],
    cpu_group: CpuGroup,
    changed_file: ChangedFile = lambda _: None,
) -> None:
    """Refuses a checkpoint that the job cannot go on from. `identity` is the data's, in the checkpoint's step."""
    checkpoint = start.checkpoint
    if not checkpoint:
        return
    manifest = checkpoint.manifest
    model_changes = _model_changes(job, manifest)
    if start.is_branch:
        _check_branch(job, checkpoint, model_changes)
        console.say(f"Branching from {checkpoint.folder}, after step {manifest.step}.")
    else:
        require_same_stages(job.config, manifest)
        differences = model_changes + _mask_change(job, manifest) + data_changes(identity, manifest)
        differences = differences or _file_change(manifest, cpu_group, changed_file)
        if differences:
            raise _of_another_run(checkpoint.folder, differences)
        console.say(f"Resuming from {checkpoint.folder}, after step {manifest.step}.")
        _warn_of_unread_weights(job.config, manifest)
    for key, value in job.config.flat().items():
        if manifest.config.get(key, value) != value:
            console.say(f"  {key} changed: {manifest.config[key]} -> {value}")
    for change in model_changes:
        console.say(f"  The model's {change}.")


def _require_same_run(config: Config, resume: str, own: Checkpoint, store: CheckpointStore) -> None:
    """Refuses a branch into a folder that holds checkpoints, unless they are that very branch's.

    A branch that kept its parent's checkpoint.dir would otherwise pass for the parent, and prune it.
    """
    saved = own.manifest.config
    is_same_run = saved["run.dir"] == config.run.dir or config.checkpoint.dir.startswith(f"{config.run.dir}/")
    leads_here = resume in (own.folder.url, saved["checkpoint.resume"])
    if not (is_same_run and leads_here):
        raise InputError(
            f"checkpoint.resume is {resume}, but {store.root} already holds a run at step {own.manifest.step}. "
            "Branch into a new run.dir and checkpoint.dir, or continue this run with checkpoint.resume=auto."
        )


def _check_branch(job: Job, parent: Checkpoint, model_changes: list[str]) -> None:
    """Refuses a branch whose model cannot take the parent's weights, or that drops a phase of the parent's."""
    stored = parent.manifest.shape
    if bool(stored.lora) != bool(job.shape.lora):
        how = "Export it, and give that" if stored.lora else "Give it"
        raise InputError(f"A branch cannot turn LoRA on or off, as from {parent.folder}. {how} as model.init_from.")
    if stored.weights != job.shape.weights or stored.trained != job.shape.trained:
        raise InputError(f"The weights in {parent.folder} do not fit this model: {'; '.join(model_changes)}.")
    refuse_dropped_stages(job.config, parent.manifest)


def _of_another_run(folder: Folder, differences: list[str]) -> InputError:
    return InputError(
        f"{folder} is of another model or other data: {'; '.join(differences)}. To continue this run, give it "
        f"the settings that it had, which are in {folder}/config.yaml. Otherwise start afresh in a new "
        f"run.dir, or branch on purpose: run.dir=NEW_FOLDER checkpoint.resume={folder} "
        "(and a new checkpoint.dir, if that is set). A stage changes the mix or the length within this run."
    )


def _warn_of_unread_weights(config: Config, manifest: Manifest) -> None:
    """Other first weights in a used folder look like a new run. Weights that have only moved are no surprise."""
    before = manifest.run_config.model.init_from
    now = config.model.init_from
    has_moved = before and before.startswith("/") and not Path(before).exists()
    if now and not (same_path(now, before) or has_moved or config.lora.rank):  # LoRA checks its base by a checksum.
        console.warn(
            f"The run goes on with its own weights, and does not read {now}. To start from those, use a new run.dir."
        )


def _branch(folder: Folder, cpu_group: CpuGroup, holds: ExitStack) -> FoundStart:
    try:
        parent = verify_together(folder, cpu_group, lambda found: open_held(found, holds))
    except DamagedError as error:
        raise InputError(
            f"checkpoint.resume is {folder}, but {error}. Give auto, never, or a whole step-NNNNNNNN folder."
        ) from error
    return FoundStart(parent, parent.manifest.progress, is_branch=True)


def verify_together(
    folder: Folder, cpu_group: CpuGroup, opening: Callable[[Folder], Checkpoint] = open_checkpoint
) -> Checkpoint:
    """Opens a checkpoint on all ranks, which share out its checksums."""
    manifest = cpu_group.on_first(lambda: opening(folder).manifest)

    def verify_share() -> None:
        shards = sorted(name for name in manifest.files if name.endswith(".distcp"))
        others = sorted(manifest.files.keys() - shards)
        manifest.verify_contents(folder, shards[cpu_group.rank :: cpu_group.size], reading_among(cpu_group.size))
        manifest.verify_contents(folder, others[cpu_group.rank :: cpu_group.size], SMALL)

    cpu_group.on_each(verify_share)
    return Checkpoint(folder, manifest)


def _require_no_run(store: CheckpointStore, run: RunFolder) -> None:
    if run.has_metrics() or not all(map(store.was_cut_off, store.steps())):
        raise InputError(
            f"checkpoint.resume is never, but {run.path} or {store.root} already holds a run. "
            "Choose a new run.dir, or continue it with checkpoint.resume=auto."
        )


def _require_no_sweep(store: CheckpointStore) -> None:
    if holds_a_sweep(store.root):
        raise InputError(f"checkpoint.dir is {store.root}, which holds a sweep. Choose another folder.")


def _require_no_lost_checkpoints(store: CheckpointStore, run: RunFolder, rollbacks: list[Rollback], step: int) -> None:
    """Refuses to begin at the run's first `step` again, unless a rollback leads there."""
    saves = [event for event in run.events() if event["event"] == "saved"]
    if rollbacks and rollbacks[-1].to_step == step:
        saves = [save for save in saves if save.get("rollbacks", 0) >= rollbacks[-1].number]
    if saves:
        raise InputError(
            f"The run in {run.path} saved step {saves[-1]['step']} to {saves[-1]['dir']}, but {store.root} holds no "
            "checkpoint. Mount that folder or set checkpoint.dir. To start again, use a new run.dir, "
            f"or delete {run.path}."
        )


def _model_changes(job: Job, manifest: Manifest) -> list[str]:
    before = manifest.shape.settings()
    now = job.shape_at(manifest.step).settings()
    return [
        f"{name} was {before[name]}, is {now[name]}"
        for name in now
        if name not in LABEL_FIELDS and before[name] != now[name]
    ]


def _mask_change(job: Job, manifest: Manifest) -> list[str]:
    """The mask changes what the model learns, but not which tokens it reads. So a branch keeps its position."""
    before = config_at(manifest.run_config, manifest.step).data.document_mask
    now = config_at(job.config, manifest.step).data.document_mask
    return [] if before == now else [f"data.document_mask was {before}, is {now}"]


def _file_change(manifest: Manifest, cpu_group: CpuGroup, changed_file: ChangedFile) -> list[str]:
    file = cpu_group.on_first(lambda: changed_file(upgraded_identity(manifest)[FILE_DIGESTS]))
    return [f"{file} holds other tokens"] if file else []


def data_changes(identity: dict[str, Any], manifest: Manifest) -> list[str]:
    """Says how the data's identity differs from the one that the checkpoint has stored."""
    before = upgraded_identity(manifest)
    words = {
        "data.path": "data.path holds other tokens",
        "documents": "its documents begin at other places",
        "examples": "its examples are packed in another way",
    }
    return [
        words.get(key) or f"{key} was {before[key]}, is {value}"
        for key, value in identity.items()
        if key != FILE_DIGESTS and before.get(key, value) != value
    ]
