"""One rank's start, in order: take the run, open the data, load the state, run the steps, and conclude."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from trainer.backends.base import Backend, collective_timeout
from trainer.batches import Batch, TrainingBatches
from trainer.checkpoint.parent import ParentCheckpoint
from trainer.checkpoint.resume import check_start, locate_start
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import CheckpointStore
from trainer.config.phases import sources_of
from trainer.config.schema import Config
from trainer.data.local_copies import is_gone
from trainer.distributed.control import RankLink
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError, Status, TrainerError
from trainer.job import Job
from trainer.loop import startup
from trainer.loop.evaluation import check_ids, evaluate
from trainer.loop.first_weights import FirstWeights, find_first_weights, find_frozen_weights
from trainer.loop.metrics import Metrics
from trainer.loop.model_files import model_files
from trainer.loop.spike_guard import SpikeGuard
from trainer.loop.stage_switch import StageSwitch
from trainer.loop.step import Pretraining, StepBoundary
from trainer.loop.turn_tokens import refuse_unlearnt_tokens
from trainer.plan.announcement import announce
from trainer.plan.run_plan import Course
from trainer.runs.folder import RunFolder
from trainer.runs.lease import Lease
from trainer.runs.spikes import SpikeWatch
from trainer.storage.folder import LocalFolder
from trainer.tokens.text_sizes import text_sizes_in
from trainer.tracking.loggers import publishing
from trainer.util import console
from trainer.util.stopwatch import Stopwatch

_SAME_IN_ALL_STAGES = Config().select("data_identity").keys() - Config().select("in_stages").keys()


def train(backend: Backend, link: RankLink) -> Status:
    """A rollback goes the way of a new start, but keeps the processes, their groups and their compiled graphs."""
    job, cpu_group = backend.job, backend.cpu_group
    cpu_group.on_first(RunFolder(job.config.run.dir).refuse_foreign_files)
    parent = ParentCheckpoint(job.config.checkpoint.dir)
    with startup.owning_the_run(job, cpu_group, link) as lease:
        while True:
            attempt = _FromACheckpoint(job, backend, link, lease, parent)
            status = attempt.train()
            if status is not None:
                return status
            config = job.config.updated(
                {"checkpoint.resume": "auto"} if job.config.checkpoint.resume == "never" else {}
            )
            job = replace(job, config=config, history=replace(job.history, first_step=attempt.first_step))


@dataclass
class _FromACheckpoint:
    job: Job
    backend: Backend
    link: RankLink
    lease: Lease
    parent: ParentCheckpoint

    def train(self) -> Status | None:
        """Returns None after a rollback."""
        job, config, cpu_group = self.job, self.job.config, self.backend.cpu_group
        self.run = RunFolder(config.run.dir, cast(LocalFolder, self.lease.guard(config.run.dir)))
        self.store = CheckpointStore(self.lease.guard(config.checkpoint.dir))
        self.start = start = locate_start(job, cpu_group)
        step, self.saved = start.progress.step, start.checkpoint.manifest if start.checkpoint else None
        # The checkpoint is compared with its own stage's data, unless it ends that stage and the data has been removed.
        left_behind = set(sources_of(config, step)) - set(sources_of(config, step + 1))
        is_over = not start.branched and cpu_group.on_first(lambda: any(map(is_gone, left_behind)))
        settled = startup.open_data(job, start.point, cpu_group, self.link, step + (start.branched or is_over))
        given = config
        config = settled.applied_to(given)
        self.job = job = replace(job, config=config)
        self.data = data = settled.data
        if is_over:
            check_start(job, start, {key: config.flat()[key] for key in _SAME_IN_ALL_STAGES}, cpu_group)
        else:
            check_start(job, start, data.at(step).identity(), cpu_group, data.at(step).changed_file)
        if start.checkpoint and step >= config.train.max_steps:
            return self._already_finished()
        self.course = cpu_group.on_first(lambda: Course.of(config, data, settled.point))

        self.job = job = replace(job, steps_done=step)
        job.stage_jobs()  # The entrypoint has checked them, unless this checkpoint is older than it took it to be.
        console.say(job.describe())
        announce(self.course, settled, given)
        cpu_group.on_each(lambda: check_ids(data.held_out, cpu_group.rank, cpu_group.size))
        self._load_model()
        if cpu_group.sum([self.link.stop_requested])[0]:
            console.say("Stopped before the first step. Run the same command to continue.")
            return Status.STOPPED

        self.lease.has_changed_the_run = True
        cpu_group.on_first(self._begin)
        return self._conclude() if self._train_steps() else None

    def _load_model(self) -> None:
        """Builds and fills the model. Rank 0 also finds the tokenizer's and the model's files, for the checkpoints."""
        job, backend, start, cpu_group = self.job, self.backend, self.start, self.backend.cpu_group
        first: FirstWeights | None
        self.base: dict[str, str] | None = None
        if job.shape.lora:
            first, self.base = find_frozen_weights(job, self.saved, cpu_group, self.link)
        else:
            first = None if start.checkpoint else find_first_weights(job, cpu_group, self.link)
        origin = start.folder or (first.folder if first else None)
        self.files: dict[str, bytes] = {}
        cpu_group.on_first(lambda: self.files.update(model_files(job, self.data, start, origin)))
        cpu_group.on_first(lambda: refuse_unlearnt_tokens(job.shape, first, start, self.data.training, self.files))
        self.text_sizes = cpu_group.on_first(lambda: text_sizes_in(self.files) if self.data.held_out else None)
        self.link.begin("building the model", slow=True)
        backend.prepare_for(job.at(start.progress.step + 1))
        backend.load_state(startup.state_sources(job, start, first, cpu_group), start.progress.updates)
        cpu_group.barrier()  # Rank 0 holds another run's checkpoint against pruning, until all have read it.

    def _begin(self) -> None:
        start, run, store = self.start, self.run, self.store
        for rollback in start.pending_rollbacks:
            rollback.mark_begun(store.root)
        store.remove_retired()
        store.remove_cut_off(after=-1 if start.branched or not start.checkpoint else start.progress.step)
        if start.branched and start.folder:
            self.parent.hold(start.folder)
        run.begin(self.job.config, start.folder)
        run.write_data_order(start.rollback_count, [segment.to_json() for segment in self.course.segments])
        noted = [event["number"] for event in run.events() if event["event"] == "rollback"]
        for rollback in (each for each in start.rollbacks if each.number not in noted):
            run.note("rollback", step=start.progress.step, **rollback.summary())
        run.note("started", step=start.progress.step, layout=self.job.describe(), run_id=run.run_id())

    def _train_steps(self) -> bool:
        """Returns whether they have ended with no rollback."""
        backend, link, run, progress = self.backend, self.link, self.run, self.start.progress
        history, train = self.job.history, self.job.config.train
        # train.stop_after_steps counts from the job's first attempt.
        self.first_step = progress.step if history.first_step is None else history.first_step
        last_step = max(
            progress.step, min(train.max_steps, self.first_step + (train.stop_after_steps or train.max_steps))
        )
        link.report(first_step=self.first_step, saved_step=progress.step, owns_run=True)
        saver, guard = self._saver_and_guard()
        is_first = self.start.branched or not (progress.step or backend.cpu_group.on_first(run.has_metrics))
        self.start.checkpoint = None  # That ends the hold for loading it. From here on, `parent` has one.
        module = Pretraining(backend, progress.step, link.beat, self.course.rates)
        evaluating = functools.partial(evaluate, module, text_sizes=self.text_sizes)
        outlets = publishing(self.job.config, run, progress, last_step, opening=self.lease.guard)
        with outlets if backend.is_global_zero else contextlib.nullcontext(lambda record: None) as publish:
            boundary = StepBoundary(
                backend=backend,
                link=link,
                progress=progress,
                last_step=last_step,
                metrics=Metrics(backend, progress, publish),
                saver=saver,
                run_files=lambda: {**run.contents(), **self.files} if backend.is_global_zero else {},
                check_ownership=self.lease.check,
                stages=StageSwitch(backend, self.course, self.data, guard, evaluating),
                guard=guard,
                evaluates_first=is_first and self.job.config.eval.at_start,
            )
            try:
                if last_step > progress.step:
                    module.fit(_Batches(self._stage_batches(progress.step, last_step), backend.clock), boundary)
                elif boundary.evaluates_first:
                    boundary.on_train_start()
                    boundary.on_train_end()
            except (TrainerError, OSError):
                link.begin("finishing a save", slow=True)
                saver.wait()
                raise
            if not guard.has_rolled_back:
                boundary.finish()
                if saver.saved_step is not None:  # The next start goes on from that.
                    self.parent.release()
        return not guard.has_rolled_back

    def _saver_and_guard(self) -> tuple[Saver, SpikeGuard]:
        job, start, run = self.job, self.start, self.run
        resumes = start.checkpoint and not start.branched
        counted = {"rollbacks": start.rollbacks[-1].number} if start.rollbacks else {}
        saver = Saver(
            job=job,
            store=self.store,
            cpu_group=CpuGroup(collective_timeout(job)),
            damaged_steps=set(start.damaged_steps),
            saved_step=start.progress.step if resumes else None,
            check_ownership=self.lease.confirm,
            on_saved=lambda step, seconds: run.note(
                "saved", step=step, dir=job.config.checkpoint.dir, seconds=seconds, **counted
            ),
            on_committed=lambda step: self.link.report(saved_step=step),
            base=self.base,
        )
        note: Any = run.note if self.backend.is_global_zero else lambda *_, **__: None
        watch = SpikeWatch(**self.saved.watch) if self.saved else SpikeWatch()
        if start.branched:  # Its parent's checkpoints are not its own to go back to.
            watch.began, watch.high = None, []
        for rollback in start.pending_rollbacks:
            watch.ceiling = rollback.ceiling or watch.ceiling
        first_step = None if resumes else start.progress.step
        guard = SpikeGuard(
            watch=watch,
            saver=saver,
            rollbacks=start.rollbacks,
            first_step=first_step,
            note=note,
            rollback_count=start.rollback_count,
            segments=self.course.segments,
            parent=self.parent,
        )
        return saver, guard

    def _stage_batches(self, after_step: int, last_step: int) -> list[TrainingBatches]:
        parts = []
        for stage in self.data.stages:
            steps = range(max(after_step, stage.after_step) + 1, min(last_step, stage.last_step) + 1)
            if steps:
                parts.append(self._batches_of(steps))
        return parts

    def _batches_of(self, steps: range) -> TrainingBatches:
        """Returns this rank's batches for steps that lie in one stage."""
        job = self.job.at(steps[0])
        corpus = self.data.at(steps[0])
        segment = self.course.segment_of(steps[0])
        order = segment.order
        starts = functools.partial(corpus.document_starts, order=order)
        counted = functools.partial(corpus.counted, order=order)
        return TrainingBatches(
            read=functools.partial(corpus.read, order=order),
            position=segment.position_after(steps[0] - 1),
            steps=len(steps),
            global_batch_size=segment.batch_size,
            micro_batch_size=job.config.train.micro_batch_size,
            dp_rank=self.backend.dp_rank,
            dp=job.layout.dp,
            seq_len=job.config.data.seq_len,
            starts=starts if job.config.data.document_mask else None,
            counted=counted if corpus.has_masks else None,
            has_examples=bool(corpus.packed),
            pinned=self.backend.pins_batches,
        )

    def _already_finished(self) -> Status:
        step, max_steps, run = self.start.progress.step, self.job.config.train.max_steps, self.run
        epochs = self.job.config.train.epochs
        key, value = ("train.epochs", f"{epochs:g}") if epochs else ("train.max_steps", max_steps)
        if self.start.branched:
            raise InputError(f"{key} is {value}, but the branch begins after step {step}. Raise it.")
        self.backend.cpu_group.on_first(
            lambda: None if run.has_metrics() else run.begin(self.job.config, self.start.folder)
        )
        console.say(f"The run has already finished, at step {step}. To go on, raise {key} from {value}.")
        return Status.DONE

    def _conclude(self) -> Status:
        step, config, cpu_group = self.start.progress.step, self.job.config, self.backend.cpu_group
        finished = step >= config.train.max_steps
        signalled = not finished and cpu_group.sum([self.link.stop_requested])[0]
        cpu_group.on_first(lambda: self.run.note("finished" if finished else "stopped", step=step))
        if finished:
            console.say(f"Finished at step {step}. The run is in {config.run.dir}.")
        elif self.job.checkpoints_last:
            console.say(f"Stopped after step {step}. Run the same command to continue.")
        else:
            console.say(f"Stopped after step {step}. {config.checkpoint.dir} will be lost with this container.")
        return Status.STOPPED if signalled else Status.DONE


@dataclass
class _Batches:
    """The stages' batches, one after the other. Without a length, Lightning would read a step ahead."""

    parts: list[TrainingBatches]
    clock: Stopwatch

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __iter__(self) -> Iterator[Batch]:
        batches = itertools.chain.from_iterable(self.parts)
        for _ in range(len(self)):
            with self.clock.timing("data"):
                batch = next(batches)
            yield batch
