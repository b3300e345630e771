"""Puts the training loop together from its parts, and has Lightning run it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from trainer.backends.groups import collective_timeout
from trainer.checkpoint.saver import Saver
from trainer.distributed.newest_records import NewestRecords
from trainer.distributed.stop_agreement import StopAgreement
from trainer.errors import TrainerError
from trainer.job.deadline import earlier_saves_s
from trainer.job.deadline_watch import DeadlineWatch
from trainer.lightning import Callback, Verdict, fit
from trainer.loop.best_step import BestStep
from trainer.loop.callbacks import callback_files
from trainer.loop.checkpointer import Checkpointer, RunFiles
from trainer.loop.evaluation import Evaluator
from trainer.loop.health import CompileWatch, SaneLosses, SkippedSteps
from trainer.loop.load_model import LoadedModel
from trainer.loop.metrics import Metrics, ResultReader
from trainer.loop.open_run import OpenRun
from trainer.loop.rank_batches import RankBatches
from trainer.loop.rank_checks import RankChecks
from trainer.loop.rank_state import Rank
from trainer.loop.recorder import Recorder
from trainer.loop.spike_guard import SpikeGuard, watch_from
from trainer.loop.timing import StragglerWatch
from trainer.loop.train_step import TrainStep
from trainer.loop.training_loop import TrainingLoop
from trainer.metric_table import Record
from trainer.runs.progress import Progress
from trainer.tracking.loggers import publishing

Publish = Callable[[Record], None]


class StepsEnded(NamedTuple):
    verdict: Verdict
    last_step: int  # The last that was applied.
    is_out_of_time: bool  # Whether this rank has asked for a stop ahead of the deadline.


def run_steps(run: OpenRun, model: LoadedModel, callbacks: list[Callback], rank: Rank) -> StepsEnded:
    """Trains until the run ends, stops or rolls back. Unless it rolls back, the last step is saved on return."""
    progress = replace(run.start.progress)
    steps = _steps_of_start(run)
    rank.link.report(began_after=job_began_after(run), saved_step=progress.step, owns_run=True)
    is_first_start = progress.step == 0 and not rank.cpu_group.on_first(run.folder.has_metrics)
    stop = StopAgreement(
        rank.cpu_group,
        lambda: rank.link.stop_requested,
        collective_timeout(run.job),
        model_copy=rank.groups.dp_rank,
        replica=rank.groups.replica,
    )
    deadline = _make_deadline_watch(run, rank)

    with deadline.watching(), _loggers(run, rank, progress, steps) as publish:
        loop = _make_loop(
            run, model, callbacks, rank, progress=progress, steps=steps, stop=stop, deadline=deadline, publish=publish
        )
        saver = loop.checkpointer.saver
        try:
            with stop:
                loop.begin(is_first_start)
                verdict = fit(
                    loop,
                    RankBatches(run.plan, steps, rank),
                    model=model.backend.model_part,
                    optimizer=model.backend.optimizer,
                    callbacks=callbacks,
                    cpu_group=rank.cpu_group,
                    max_steps=run.job.config.train.max_steps,
                )
        except (TrainerError, OSError):
            rank.link.begin("finishing a save", slow=True)
            saver.wait()
            raise

        if verdict is not Verdict.ROLL_BACK:
            if not steps:  # A run of no steps still leaves a checkpoint to export.
                loop.checkpointer.save_unless_saved()
            loop.checkpointer.finish()
            if saver.saved_step is not None:  # The next start goes on from that.
                rank.parent.release()
    return StepsEnded(verdict, progress.step, deadline.has_asked_to_stop)


def job_began_after(run: OpenRun) -> int:
    """Returns the step after which the job's first attempt began to train."""
    began_after = run.job.attempts.began_after
    return run.start.progress.step if began_after is None else began_after


def _steps_of_start(run: OpenRun) -> range:
    train = run.job.config.train
    last_step = train.max_steps
    if train.stop_after_steps:
        last_step = min(last_step, job_began_after(run) + train.stop_after_steps)
    steps_done = run.start.progress.step
    return range(steps_done + 1, max(steps_done, last_step) + 1)


@contextlib.contextmanager
def _loggers(run: OpenRun, rank: Rank, progress: Progress, steps: range) -> Iterator[Publish]:
    """Gives the function that logs a record. Under Ray, it also leaves the record for Ray Train."""
    if not rank.is_first:
        yield _ignore
        return
    records_dir = run.job.records_dir
    with publishing(run.job.config, run.folder, progress, steps.stop - 1, opening=rank.lease.guard) as log:

        def publish(record: Record) -> None:
            log(record)
            if records_dir:
                NewestRecords(records_dir).write(record)

        yield publish


def _make_loop(
    run: OpenRun,
    model: LoadedModel,
    callbacks: list[Callback],
    rank: Rank,
    *,
    progress: Progress,
    steps: range,
    stop: StopAgreement,
    deadline: DeadlineWatch,
    publish: Publish,
) -> TrainingLoop:
    job = run.job
    plan = run.plan
    start = run.start
    note = run.folder.note if rank.is_first else _ignore
    train_step = TrainStep(model.backend, rank.groups, rank.clock, rank.link.beat)
    saver = _make_saver(run, model, rank, stop, deadline)
    compile_watch = CompileWatch(model.backend)
    straggler_watch = StragglerWatch(train_step, note)

    def run_files() -> RunFiles:
        if not rank.is_first:
            return {}
        return {**run.folder.contents(), **model.files, **callback_files(callbacks)}

    spike_guard = SpikeGuard(
        job=job,
        watch=watch_from(start),
        saver=saver,
        cpu_group=rank.cpu_group,
        segments=plan.samples.segments,
        rollbacks=start.rollbacks,
        rollback_count=start.rollback_count,
        run_began_after=None if start.is_resume else start.progress.step,
        parent=rank.parent,
        note=note,
    )
    rank_checks = RankChecks(
        saver=saver,
        deadline=deadline,
        lease=rank.lease,
        compile_watch=compile_watch,
        straggler_watch=straggler_watch,
        layout=job.layout,
    )
    recorder = Recorder(
        progress=progress,
        plan=plan,
        reader=ResultReader(model.backend, plan),
        metrics=Metrics(job, plan, rank.clock, straggler_watch.peak_memory),
        publish=publish,
        note=note,
        sane_losses=SaneLosses(job.shape.vocab_size),
        skipped_steps=SkippedSteps(job.config.train.max_skipped_in_a_row, way_back=saver.way_back),
        spike_guard=spike_guard,
        saver=saver,
    )
    evaluator = Evaluator(
        job=job,
        plan=plan,
        inputs=model.evaluation,
        train_step=train_step,
        stop=stop,
        link=rank.link,
        compile_watch=compile_watch,
        baselines=start.checkpoint.manifest.baselines if start.checkpoint and start.is_resume else {},
        base_scores=model.base_scores,
        best_step=_make_best_step(run, rank, saver),
    )
    checkpointer = Checkpointer(
        saver=saver,
        deadline=deadline,
        plan=plan,
        progress=progress,
        backend=model.backend,
        spike_guard=spike_guard,
        evaluator=evaluator,
        run_files=run_files,
        began_from=_base_model(run),
        link=rank.link,
        clock=rank.clock,
    )
    return TrainingLoop(
        job=job,
        plan=plan,
        steps=steps,
        progress=progress,
        link=rank.link,
        stop=stop,
        train_step=train_step,
        rank_checks=rank_checks,
        recorder=recorder,
        evaluator=evaluator,
        spike_guard=spike_guard,
        checkpointer=checkpointer,
    )


def _base_model(run: OpenRun) -> str:
    """Returns the name of the weights from which training began. It is empty for a run from scratch."""
    if run.start.checkpoint:
        return run.start.checkpoint.manifest.base_model
    return run.job.config.model.init_from or ""


def _make_deadline_watch(run: OpenRun, rank: Rank) -> DeadlineWatch:
    def request_stop() -> None:
        rank.link.stop_requested = True

    saves_s = rank.cpu_group.on_first(lambda: earlier_saves_s(run.job, run.folder.events()))
    return DeadlineWatch(run.job, saves_s, request_stop)


def _make_saver(run: OpenRun, model: LoadedModel, rank: Rank, stop: StopAgreement, deadline: DeadlineWatch) -> Saver:
    start = run.start

    def note_save(step: int, seconds: float) -> None:
        after_rollback = {"rollbacks": start.rollbacks[-1].number} if start.rollbacks else {}
        url = run.job.config.checkpoint.dir
        run.folder.note("saved", step=step, dir=url, seconds=seconds, ranks=run.job.layout.world_size, **after_rollback)

    return Saver(
        job=run.job,
        store=run.store,
        cpu_group=rank.saver_group,
        damaged_steps=set(start.damaged_steps),
        saved_step=start.progress.step if start.is_resume else None,
        check_ownership=rank.lease.confirm,
        on_saved=note_save,
        on_committed=lambda step: rank.link.report(saved_step=step),
        base=model.lora_base,
        stop_time=stop.noticed_at,
        deadline=deadline,
    )


def _make_best_step(run: OpenRun, rank: Rank, saver: Saver) -> BestStep | None:
    score_name = run.job.config.checkpoint.keep_best
    if not score_name:
        return None
    earlier = rank.cpu_group.on_first(lambda: run.store.candidates(score_name, run.start.damaged_steps))
    return BestStep(score_name, saver, earlier)


def _ignore(*_: Any, **__: Any) -> None:
    pass
