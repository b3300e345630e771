"""The training loop: step, record, evaluate, save, stop. All ranks take the same way through it.

For each batch, Lightning calls `run_step`, then the user's callbacks, and then `end_step`.
"""

from dataclasses import dataclass
from typing import NoReturn

from trainer.batches import Batch
from trainer.checkpoint.saver import is_multiple
from trainer.distributed.control import RankLink
from trainer.distributed.stop_agreement import StopAgreement
from trainer.job import Job
from trainer.lightning import Verdict
from trainer.loop.checkpointer import Checkpointer
from trainer.loop.evaluation import Evaluator
from trainer.loop.profiling import profiling
from trainer.loop.rank_checks import RankChecks
from trainer.loop.recorder import Recorder
from trainer.loop.spike_guard import SpikeGuard
from trainer.loop.train_step import Dropped, StepGate, TrainStep, Update
from trainer.metric_table import Record
from trainer.plan.run_plan import RunPlan
from trainer.runs.progress import Progress
from trainer.util import console


@dataclass(frozen=True)
class Trained:
    """A step that has been applied, recorded and, if that was due, evaluated."""

    save_is_due: bool
    evaluation_was_stopped: bool = False


@dataclass(frozen=True, kw_only=True)
class TrainingLoop:
    job: Job
    plan: RunPlan
    steps: range  # Those that this start is to run.
    progress: Progress
    link: RankLink
    stop: StopAgreement
    train_step: TrainStep
    rank_checks: RankChecks
    recorder: Recorder
    evaluator: Evaluator
    spike_guard: SpikeGuard
    checkpointer: Checkpointer

    def run_step(self, batch: Batch) -> Trained | Dropped:
        # Step.
        step = self.progress.step + 1
        update = self._train_on(batch, step)
        if isinstance(update, Dropped):
            return update
        self._advance(step)
        self.rank_checks.after_step(step)

        # Record. A save and an evaluation need every result, so they make the host wait for the device.
        saves = update.save_is_overdue or self._save_is_planned(step)
        evaluates = self.evaluator.is_due(step)
        self.recorder.add(update, self.progress.tokens, wait=saves or evaluates)
        if not evaluates:
            self.recorder.record()
            return Trained(saves)

        # Evaluate. The scores go into this step's record, and the best step so far is saved.
        self.recorder.record(keep_newest=True)
        scores = self.evaluator.run(step)
        self.recorder.record(scores=scores)
        self.recorder.restart_clock()
        is_best = scores.get("best_step") == step
        return Trained(saves or is_best, evaluation_was_stopped=not scores)

    def end_step(self, outcome: Trained | Dropped, callback_stops: bool) -> Verdict:
        if isinstance(outcome, Dropped):
            self._save_last_whole_step(outcome)
            return Verdict.STOP
        step = self.progress.step
        stops = step == self.steps[-1] or outcome.evaluation_was_stopped or callback_stops
        if stops:
            self.recorder.record_all()
        if callback_stops:
            console.say(f"A callback has asked to stop after step {step}.")

        # Save, unless the loss has spiked and the run goes back. A thread writes a copy of the state in host memory.
        if self.spike_guard.must_act:
            self.link.begin("rolling back", slow=True)
            self.spike_guard.act(step)
            return Verdict.ROLL_BACK
        if outcome.save_is_due or stops:
            self.checkpointer.save()
            self.recorder.restart_clock()

        # Stop, or go on, perhaps in a new phase. A stop signal takes effect inside the next step, and drops it.
        self._raise_if_held_out_data_is_unreadable()
        if stops:
            return Verdict.STOP
        if self.plan.changes_phase_after(step):
            self._enter_phase(step + 1)
            self._take_baselines(step, is_first_start=False)
        self.link.begin(f"step {step + 1}", slow=self.rank_checks.may_compile, after_step=step)
        return Verdict.GO_ON

    def begin(self, is_first_start: bool) -> None:
        """Comes before the first step, and also where a start has no step to run."""
        step = self.progress.step
        self._enter_phase(step + 1)
        self._take_baselines(step, is_first_start)
        self.link.begin(f"step {step + 1}", slow=True, training=True, after_step=step)
        self.recorder.restart_clock()

    @property
    def steps_done(self) -> int:
        return self.progress.step

    def take_records(self) -> list[Record]:
        return self.recorder.take_records()

    def _train_on(self, batch: Batch, step: int) -> Update | Dropped:
        gate = _Gate(self.stop, self.checkpointer)
        self.rank_checks.before_step()
        with profiling(self.job, self.train_step, self.link, step), self.train_step.clock.timing("step"):
            return self.train_step.run(batch, step, self.plan.lr_at(step), gate)

    def _advance(self, step: int) -> None:
        _, segment, positions = self.plan.samples_at(step)
        self.progress.advance(tokens=len(positions) * segment.seq_len, position=positions.stop)

    def _save_is_planned(self, step: int) -> bool:
        settings = self.plan.phase_at(step).config.checkpoint
        if is_multiple(step, settings.every_steps) or is_multiple(step, settings.keep_every_steps):
            return True
        return step == self.steps[-1] or self.plan.changes_phase_after(step)

    def _enter_phase(self, step: int) -> None:
        """Prepares for the phase that has this step, and announces it if it begins here."""
        workload = self.job.workload_at(step)
        self.train_step.backend.enter(workload)
        self.rank_checks.enter(workload)
        self.evaluator.enter_phase()
        self.spike_guard.expect(workload, self.plan.samples.data.at(step))

        phase = self.plan.phase_at(step)
        if phase.after_step and step == phase.after_step + 1:
            changes = ", ".join(f"{key}={value}" for key, value in phase.changes.items())
            console.say(f"A new stage begins after step {phase.after_step}: {changes}.")
            self.recorder.note("stage", step=phase.after_step, changes=phase.changes)

    def _take_baselines(self, step: int, is_first_start: bool) -> None:
        """Evaluates before the next step, if that brings new sources or tasks, or another way to measure them."""
        if self.job.config.eval.at_start and self.evaluator.lacks_baselines(step + 1):
            scores = self.evaluator.run_at_start(step)
            self._raise_if_held_out_data_is_unreadable()
            self.recorder.record_start(scores, has_record=not is_first_start)
            self.recorder.restart_clock()

    def _raise_if_held_out_data_is_unreadable(self) -> None:
        """The last whole step's save has begun by now, if it needs one."""
        if self.evaluator.error:
            self.checkpointer.finish()
            raise self.evaluator.error

    def _save_last_whole_step(self, dropped: Dropped) -> None:
        """Saves after a dropped step, unless this start has made no progress or that checkpoint exists."""
        step = self.progress.step
        console.say(f"Dropped the unfinished step {step + 1}. The next start runs it again.")
        self.link.begin(f"saving step {step}", slow=True)
        self.recorder.record_all()
        if step in self.steps:
            self.checkpointer.save_unless_saved()
        if dropped.is_unreadable:
            self.checkpointer.finish()
            self._raise_on_all_ranks(dropped.error)

    def _raise_on_all_ranks(self, error: Exception | None) -> NoReturn:
        def raise_own() -> None:
            if error:
                raise error

        self.train_step.groups.cpu_group.on_each(raise_own)
        raise AssertionError("No rank has the error that it voted for.")


@dataclass(frozen=True)
class _Gate(StepGate):
    """Lets a stop end a step before any micro-batch, or before the update."""

    stop: StopAgreement
    checkpointer: Checkpointer

    def begin_step(self, micro_batches: int) -> None:
        self.stop.expect_update(micro_batches)

    def may_begin_micro_batch(self, copies_meet: bool) -> bool:
        return self.stop.may_begin(copies_meet=copies_meet)

    def may_update(self) -> bool:
        return self.stop.may_begin(update=True)

    def save_is_overdue(self) -> bool:
        return self.checkpointer.is_overdue()
