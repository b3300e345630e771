"""One training step, from top to bottom.

For each batch, Lightning calls `Pretraining.training_step` (parts 1 to 4) and then `StepBoundary.on_train_batch_end`
(parts 5 to 8). Precompile mode runs the first half with no boundary.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch

from trainer.backends.base import Backend, collective_timeout
from trainer.backends.runner import StepWork
from trainer.batches import Batch, MicroBatch
from trainer.checkpoint.saver import Saver, Snapshot, is_multiple
from trainer.distributed.control import RankLink
from trainer.distributed.stop_agreement import StopAgreement
from trainer.job.grace import micro_batches_in_a_stop
from trainer.lightning import Callback, StepModule, Trainer
from trainer.loop.health import CompileWatch, HealthySteps, SkippedSteps
from trainer.loop.metrics import Metrics, StepResult, Update
from trainer.loop.profiling import profiling
from trainer.loop.spike_guard import SpikeGuard
from trainer.loop.stage_switch import Evaluate, StageSwitch
from trainer.loop.timing import CollectiveSampler, StragglerWatch
from trainer.plan.schedule import Schedule
from trainer.runs.progress import Progress
from trainer.util import console

WARM_UP_STEPS = 2  # The steps of a start, or of a stage, that may compile.


class Pretraining(StepModule):
    """The work on the device. `on_micro_batch` is the heartbeat that tells the entrypoint that this rank is alive."""

    backend: Backend

    def __init__(
        self, backend: Backend, steps_done: int, on_micro_batch: Callable[[], None], rates: Schedule | None = None
    ) -> None:
        super().__init__()
        self.backend = backend
        self.model = backend.model_part
        self.steps_done = steps_done
        self.on_micro_batch = on_micro_batch
        self.rates = rates or Schedule(backend.job.config)
        self.boundary: StepBoundary | None = None

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Update]:
        """Returns no update where a stop has dropped the step. The weights and Adam's moments are then untouched."""
        step = self.steps_done + batch_idx + 1
        profiler = profiling(self.backend, self.boundary.link, step) if self.boundary else nullcontext()
        with profiler, self.backend.clock.timing("step"):
            return self._step(step, batch)

    def _step(self, step: int, batch: Batch) -> dict[str, Update]:
        backend, job, boundary = self.backend, self.backend.job, self.boundary
        self.on_micro_batch()

        # 1. Batch. Gradients are averaged over data- and context-parallel ranks, so this weighs all tokens equally.
        all_tokens: float = job.layout.world_size * batch.labels.numel()  # As the vote counts them: on each rank.
        if batch.has_examples:  # Counting their labels first spares the update a second graph, which rescales.
            with backend.clock.timing("vote"):
                [all_tokens] = backend.cpu_group.sum([batch.counted_tokens])
        scale = _ratio(job.layout.cp * job.layout.world_size, all_tokens)
        if boundary:
            boundary.begin_step(len(batch.tokens))

        # 2. Forward and backward, in the backend's order. A stop can end the step before any micro-batch.
        votes = None

        def may_begin(number: int) -> bool:
            nonlocal votes
            admitted = not boundary or boundary.stop.may_begin()
            if admitted and number + 1 == len(batch.tokens):
                votes = self._start_vote(batch)
            return admitted

        loss = backend.runner.train(StepWork(batch, scale, may_begin, self.on_micro_batch))

        # 3. Vote. It has run in the background of the last micro-batch, so only a rank that is far ahead waits for it.
        # That rank could otherwise begin the update, and commit the others to a long step in spite of a stop.
        with backend.clock.timing("vote"):
            vote = Vote(*(votes or self._start_vote(batch))())
        if boundary and not boundary.may_update(vote):
            return {}
        if vote.counted_tokens != all_tokens:  # Some labels of plain text were masked.
            backend.scale_gradients(factor := _ratio(all_tokens, vote.counted_tokens))
            loss = loss * torch.tensor([factor]).to(backend.device)

        # 4. Update. The device clips the gradients, and skips the step if they are not finite.
        lr = self.rates.at(step)
        report = backend.update(loss, lr)
        return {"update": Update(step=step, lr=lr, report=report, attended=batch.attended)}

    @torch.no_grad()
    def held_out_loss(self, batches: Iterable[Batch]) -> tuple[float, int]:
        """Runs the forward pass alone. Returns the summed loss and the counted tokens, over all ranks."""
        backend, layout, counted = self.backend, self.backend.job.layout, 0

        def micro_batches() -> Iterator[MicroBatch]:
            nonlocal counted
            for batch in batches:
                counted += batch.counted_tokens
                yield from (batch[number] for number in range(len(batch.tokens)))

        waited = backend.clock["device"]
        loss = backend.runner.evaluate(micro_batches(), self.on_micro_batch)
        backend.clock["device"] = waited  # That is for the waits within steps.
        backend.end_evaluation()
        total, count = backend.cpu_group.sum([backend.read([loss])[0][0], counted])
        # A tensor-parallel group's ranks have the same loss. All ranks of one copy of the model count the same batches.
        return total / layout.tp, round(count * layout.dp / layout.world_size)

    def _start_vote(self, batch: Batch) -> Callable[[], list[float]]:
        overdue = bool(self.boundary and self.boundary.save_is_overdue())
        return self.backend.cpu_group.start_sum(Vote(batch.counted_tokens, batch.error is not None, overdue))


def _ratio(numerator: float, tokens: float) -> float:
    """A step that counts no token has no loss. A NaN makes the device skip it."""
    return numerator / tokens if tokens else math.nan


class Vote(NamedTuple):
    """What each rank brings to a step, or the sum of all ranks'. Clocks and disks differ, so any rank decides."""

    counted_tokens: float = 0
    unreadable: float = 0  # The rank could not read its batch.
    save_is_overdue: float = 0


@dataclass(eq=False, kw_only=True)
class StepBoundary(Callback):
    """What follows the update. All ranks take the same way through it."""

    backend: Backend
    link: RankLink
    progress: Progress
    last_step: int
    metrics: Metrics
    saver: Saver
    run_files: Callable[[], Mapping[str, bytes | Iterable[bytes]]]  # What a checkpoint carries beside its tensors.
    check_ownership: Callable[[], None]  # `Lease.check`.
    stages: StageSwitch
    guard: SpikeGuard
    evaluates_first: bool
    _evaluate_stage: Evaluate | None = None  # The current stage's evaluation, if it holds data out.
    _steps_in_stage: int = 0  # Of this start.
    _vote: Vote = field(default_factory=Vote)
    _dropped: bool = False
    _saved_at: float = field(default_factory=time.monotonic)
    _snapshot_step: int | None = None
    _has_evaluated: bool = False
    _step_began_at: float = 0.0
    _stop_time: float | None = None
    _data_error: Exception | None = None
    _sampler: CollectiveSampler | None = None

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        config, progress = self.backend.job.config, self.progress
        if self._dropped:
            self._data_error = batch.error
            self._save_last_whole_step(trained=batch_idx > 0)
            trainer.should_stop = True
            return
        progress.advance(
            tokens=config.train.global_batch_size * config.data.seq_len,
            position=self.stages.course.position_after(progress.step + 1),
        )
        self._check_health()

        last = progress.step == self.last_step
        ends_stage = self.stages.after(progress.step) is not None
        intervals = config.checkpoint.every_steps, config.checkpoint.keep_every_steps
        saving = last or ends_stage or self._vote.save_is_overdue > 0
        saving = saving or any(is_multiple(progress.step, every) for every in intervals)
        due = is_multiple(progress.step, config.eval.every_steps) or progress.step == config.train.max_steps
        evaluating = due and self._evaluate_stage is not None
        stopping = False

        # 5. Record. Results are read from the device only when one is to be logged, or before a save or evaluation.
        results = self.metrics.collect(outputs["update"], wait=saving or evaluating)
        for result in results[:-1] if evaluating else results:
            self._record(result, {})

        # 6. Evaluate. The held-out loss goes into this step's record. A stop cuts the evaluation short.
        if evaluating:
            validation = self._evaluate()
            self._record(results[-1], validation)
            stopping = not validation

        # 7. Save, unless the loss has spiked and the run goes back. A thread writes a copy of the state in host memory.
        if self._goes_back():
            trainer.should_stop = True
            return
        if saving or stopping:
            self.save()

        # 8. Stop, or go on, perhaps in a new stage. A stop that has not cut an evaluation short drops the next step.
        trainer.should_stop = last or stopping
        if ends_stage and not trainer.should_stop:
            self._enter_stage()
        if saving or evaluating:
            self.metrics.restart_clock()
        self.link.begin(f"step {progress.step + 1}", slow=self._steps_in_stage < WARM_UP_STEPS)

    def begin_step(self, micro_batches: int) -> None:
        self.stop.expect_update(micro_batches)
        self._step_began_at = time.monotonic()

    def save_is_overdue(self) -> bool:
        minutes = self.backend.job.config.checkpoint.every_minutes
        return bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes)

    def may_update(self, vote: Vote) -> bool:
        """Whether the step is to be applied. All ranks get the same answer."""
        self._vote, self._dropped = vote, bool(vote.unreadable) or not self.stop.may_begin(update=True)
        return not self._dropped

    def stop_time(self) -> float | None:
        """Returns when this rank learnt of a stop, if it has."""
        if self._stop_time is None and (self.link.stop_requested or (hasattr(self, "stop") and self.stop.wanted)):
            self._stop_time = time.monotonic()
        return self._stop_time

    def _enter_stage(self) -> None:
        self._steps_in_stage, self._has_evaluated = 0, False
        self._evaluate_stage = self.stages.enter(self.progress.step + 1)

    def _goes_back(self) -> bool:
        if not self.guard.must_act:
            return False
        self.link.begin("rolling back", slow=True)
        self.saver.finish_in_background()
        self.guard.act(self.progress.step, self.backend.cpu_group.on_first)
        return True

    def _check_health(self) -> None:
        steps_before, self._steps_in_stage = self._steps_in_stage, self._steps_in_stage + 1
        self.saver.raise_if_crashed()
        self.check_ownership()
        self._compiles.check(self.progress.step, expected=steps_before < WARM_UP_STEPS)
        self._stragglers.after_step(self.progress.step, may_have_compiled=steps_before < WARM_UP_STEPS)
        self.metrics.peak_of_all = self._stragglers.peak_memory
        if steps_before == WARM_UP_STEPS:  # The first step at full speed shows how long a stop will take.
            layout = self.backend.job.layout
            micro_batch_s = (time.monotonic() - self._step_began_at) / layout.accumulation
            under_way = micro_batches_in_a_stop(layout.backend, layout.accumulation, layout.pp)
            self.saver.expect_stop_delay(under_way * micro_batch_s)

    def _record(self, result: StepResult, validation: dict[str, Any]) -> None:
        self.progress.updates += not result.skipped
        self.metrics.log(result, validation)
        sane = self._health.is_healthy(result)
        if self.guard.observe(result, sane):
            self.saver.note_healthy(result.step)
        if not self.guard.must_act:
            self._skips.check(result)

    def _evaluate(self) -> dict[str, Any]:
        assert self._evaluate_stage
        self.link.begin(f"evaluating step {self.progress.step}", slow=not self._has_evaluated)
        with self.backend.clock.timing("evaluation"):
            validation = self._evaluate_stage(lambda: not self.stop.may_begin())
        self._compiles.check(self.progress.step, expected=not self._has_evaluated)
        self._has_evaluated = True
        return validation

    def save(self) -> None:
        """Begins to save the last whole step, once any earlier save has ended."""
        self.link.begin(f"saving step {self.progress.step}", slow=True)
        with self.backend.clock.timing("saving"):
            self.saver.save(self._snapshot)

    def _snapshot(self) -> Snapshot:
        self._saved_at, self._snapshot_step = time.monotonic(), self.progress.step
        state = self.stages.course.state_at(self.progress.step, self.stages.data)
        state |= {"watch": asdict(self.guard.watch), "rollbacks": self.guard.rollback_count}
        return Snapshot(
            progress=replace(self.progress),
            tiles=self.backend.snapshot(),
            run_files=self.run_files(),
            started_at=self._saved_at,
            state=state,
        )

    def _save_last_whole_step(self, trained: bool) -> None:
        """Saves after a dropped step, unless this start has made no progress or that checkpoint exists."""
        console.say(f"Dropped the unfinished step {self.progress.step + 1}. The next start runs it again.")
        self.link.begin(f"saving step {self.progress.step}", slow=True)
        for result in self.metrics.collect_rest():
            self._record(result, {})
        self.saver.wait()
        if trained and self.saver.saved_step != self.progress.step:
            self.save()

    # Before the first step, and after the last.

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        module.boundary = self
        self.saver.stop_time = self.stop_time

    def on_train_start(self, *_: Any) -> None:
        backend, link = self.backend, self.link
        timeout = collective_timeout(backend.job)
        self.stop = StopAgreement(backend.cpu_group, backend.lockstep, lambda: self.stop_time() is not None, timeout)
        self._skips = SkippedSteps(backend.job.config.train.max_skipped_in_a_row, way_back=self.saver.way_back)
        self._compiles, self._health = CompileWatch(backend), HealthySteps(backend.job.shape.vocab_size)
        self._stragglers = StragglerWatch(backend, self.guard.note)
        if backend.job.layout.device == "cpu" and backend.cpu_group.size > 1:
            self._sampler = CollectiveSampler(backend.clock)
        self._enter_stage()
        if self.evaluates_first and self._evaluate_stage:
            self.metrics.log_first(self._evaluate())
        link.begin(f"step {self.progress.step + 1}", slow=True, training=True)
        self.metrics.restart_clock()

    def on_train_end(self, *_: Any) -> None:
        self._end_threads(wait=True)

    def on_exception(self, *_: Any) -> None:
        self._end_threads(wait=False)

    def _end_threads(self, wait: bool) -> None:
        if self._sampler:
            self._sampler.close()
        if hasattr(self, "stop"):
            self.stop.close(wait)

    def finish(self) -> None:
        """Makes sure of a checkpoint of the last whole step, at the end of a start that has not failed."""
        if self.progress.step not in (self._snapshot_step, self.saver.saved_step) and not self._dropped:
            self.save()
        self.link.begin(f"saving step {self.progress.step}", slow=True)
        self.saver.require_saved()
        self.saver.finish_pruning()
        if self._vote.unreadable:
            self.backend.cpu_group.on_each(self._raise_data_error)

    def _raise_data_error(self) -> None:
        if self._data_error:
            raise self._data_error
