"""What a run does about a spike: it warns, rolls back or stops. All ranks see the same losses, and so act alike."""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from trainer.checkpoint.manifest import DamagedError
from trainer.checkpoint.parent import ParentCheckpoint
from trainer.checkpoint.rollbacks import Rollback
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import open_checkpoint
from trainer.config.phases import sources_of
from trainer.data.local_copies import is_gone
from trainer.data.segments import Segment, until
from trainer.errors import InputError, OutageError, TrainerError
from trainer.loop.metrics import StepResult
from trainer.runs.spikes import SpikeWatch
from trainer.util import console

# For each try: the steps of data that it skips beyond those that were read, and how many checkpoints further it goes
# back. The bad data may go on, or the harm may be older than the rise.
_TRIES = ((0, 0), (16, 0), (64, 1), (256, 1))


@dataclass
class SpikeGuard:
    watch: SpikeWatch
    saver: Saver
    rollbacks: list[Rollback]  # The run's, so far.
    first_step: int | None  # Where the run began, if this start began there too. That needs no checkpoint.
    note: Callable[..., None]  # `RunFolder.note`, on rank 0.
    rollback_count: int  # `Start.rollback_count`.
    segments: list[Segment]  # `Course.segments`.
    parent: ParentCheckpoint
    has_rolled_back: bool = False

    def __post_init__(self) -> None:
        self._spare()

    def observe(self, result: StepResult, sane: bool) -> bool:
        """Takes each step's result, and returns whether that step was healthy."""
        watch, began, was_spike = self.watch, self.watch.began, self.watch.in_spike
        if was_spike and self.must_act:  # Steps that were read together with the one that showed the spike.
            return False
        watch.observe(result.step, result.loss, sane)
        self._spare()
        saved_step = self.saver.saved_step
        if watch.began is None and saved_step is not None and saved_step < result.step:
            self.parent.release()  # The branch now has a checkpoint of its own to go back to.
        if watch.in_spike and not was_spike:
            console.warn(f"{self._describe()} The last checkpoint from before that is kept until the run recovers.")
            self.note("spike", step=watch.began, level=watch.level, losses=watch.high)
        elif was_spike and not watch.in_spike:
            console.say(f"By step {result.step}, the loss has recovered from the spike of step {began}.")
            self.note("recovered", step=result.step, spike_step=began)
        return watch.began is None

    @property
    def must_act(self) -> bool:
        return self.watch.in_spike and self.saver.job.config.train.on_spike != "warn"

    def act(self, step: int, on_first: Callable[[Callable[[], Rollback]], Rollback]) -> None:
        """Stores the decision to roll back, or raises why the run ends. No save may be under way."""
        rollback = on_first(lambda: self._decide(step))
        self.has_rolled_back = True
        console.warn(f"Rolling back to step {rollback.to_step}, past the data of {rollback.skip_steps} steps.")

    def _spare(self) -> None:
        self.saver.spare(self.watch.began and self.watch.began - 1)

    def _describe(self) -> str:
        level, losses = self.watch.level, (f"{loss:.4g}" if loss is not None else "nan" for loss in self.watch.high)
        before = "" if level is None else f" from about {level:.4g}"
        return f"The loss has spiked at step {self.watch.began}:{before} to {', '.join(losses)}."

    def _decide(self, step: int) -> Rollback:
        config, targets = self.saver.job.config, self._targets()
        if not targets:
            self._end(
                step,
                "No checkpoint from before it is left to go on from. To go on regardless, set train.on_spike=warn.",
            )
        if config.train.on_spike == "stop":
            flags = f"--to {targets[0]} --skip-steps {step - targets[0]}"
            by_hand = f"trainer rollback {shlex.quote(config.checkpoint.dir)} {flags}"
            by_hand = by_hand if targets[0] in self.saver.store.steps() else "train.on_spike=rollback"
            self._end(step, f"Stopping, as train.on_spike says. To go back: {by_hand}. To go on: train.on_spike=warn.")
        if len(tried := self._tries_so_far(targets[0])) >= len(_TRIES):
            self._end(
                step,
                f"Giving up: {len(tried)} rollbacks have skipped the data of {sum(each.skip_steps for each in tried)} "
                "steps, and it has come back each time. So a stretch of bad data is unlikely to be the cause. Lower "
                "the learning rate, or look for a faulty device or source. trainer show prints what a step has read.",
            )
        further, older = _TRIES[len(tried)]
        target = targets[min(older, len(targets) - 1)]
        rollback = Rollback(
            number=self.rollback_count + 1,
            to_step=target,
            skip_steps=step - target + further,
            from_step=step,
            automatic=True,
            ceiling=self.watch.ceiling,
            history=tuple(until(self.segments, step)),
        )
        try:
            rollback.write(self.saver.store.root)
        except OSError as error:
            raise OutageError(f"The decision to roll back cannot be stored: {error}") from error
        return rollback

    def _targets(self) -> list[int]:
        """Returns the steps to which the run can go back, newest first."""
        store, steps = self.saver.store, []
        for step in store.current_steps():
            with contextlib.suppress(DamagedError):
                if step < (self.watch.began or 0) and step not in self.saver.damaged_steps:
                    steps.append(open_checkpoint(store.folder(step)).manifest.step)
        if not steps and self.first_step is not None and not self.parent.is_gone():
            steps = [self.first_step]
        return list(filter(self._can_go_on_from, steps))

    def _can_go_on_from(self, step: int) -> bool:
        """A stage that was over at this start need not have its data any more, nor suit these nodes."""
        job = self.saver.job
        try:
            replace(job, steps_done=step).stage_jobs()
        except InputError:
            return False
        return not any(
            map(is_gone, set(sources_of(job.config, step + 1)) - set(sources_of(job.config, job.steps_done + 1)))
        )

    def _tries_so_far(self, target: int) -> list[Rollback]:
        """Returns the last rollbacks, as far as the run has not got past the trouble that they were for."""
        tried: list[Rollback] = []
        began = self.watch.began or 0
        for rollback in reversed(self.rollbacks):
            if not rollback.automatic or (target > rollback.to_step and began > rollback.from_step):
                break
            tried.append(rollback)
        return tried

    def _end(self, step: int, why: str) -> NoReturn:
        self.note("stopped", step=step, spike_step=self.watch.began)
        raise TrainerError(f"{self._describe()} {why}")
