"""What a run does about a spike: it warns, rolls back or stops. All ranks see the same losses, and so act alike."""

import contextlib
import hashlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from trainer.checkpoint.manifest import DamagedError
from trainer.checkpoint.parent import ParentCheckpoint
from trainer.checkpoint.resume import FoundStart
from trainer.checkpoint.rollbacks import Rollback
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import open_checkpoint
from trainer.config.phases import sources_of
from trainer.data.corpus import Corpus
from trainer.data.local_copies import is_gone
from trainer.data.segments import Segment, until
from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import DivergedError, InputError, OutageError
from trainer.job import Job
from trainer.job.workload import Workload
from trainer.loop.metrics import StepResult
from trainer.runs.spikes import SpikeWatch
from trainer.util import console


class _Try(NamedTuple):
    """How one rollback deals with a spike. The bad data may go on, or the harm may be older than the rise."""

    further_steps: int  # Their data is skipped too, beyond the steps that ran.
    older_checkpoints: int  # How far it goes back beyond the last checkpoint from before the spike.


_TRIES = (_Try(0, 0), _Try(16, 0), _Try(64, 1), _Try(256, 1))


def watch_from(start: FoundStart) -> SpikeWatch:
    """Returns the watch as the checkpoint has stored it."""
    watch = SpikeWatch(**start.checkpoint.manifest.watch) if start.checkpoint else SpikeWatch()
    if start.is_branch:  # Its parent's checkpoints are not its own to go back to.
        watch.end_rise()
    for rollback in start.pending_rollbacks:
        watch.ceiling = rollback.ceiling or watch.ceiling
    return watch


@dataclass(kw_only=True)
class SpikeGuard:
    job: Job
    watch: SpikeWatch
    saver: Saver
    cpu_group: CpuGroup
    segments: list[Segment]  # What each step reads, as this start has planned it.
    rollbacks: list[Rollback]  # The run's, so far.
    rollback_count: int  # With those whose records are gone.
    run_began_after: (
        int | None
    )  # Where the run began, if this start began there too. Going back there needs no checkpoint.
    parent: ParentCheckpoint
    note: Callable[..., None]  # Adds an event to the run's folder.

    def __post_init__(self) -> None:
        self._spare_last_checkpoint()

    def expect(self, workload: Workload, corpus: Corpus) -> None:
        """Tells the watch what a phase trains on. A loss that rises with other data or another RoPE is no spike."""
        shape = workload.shape
        task = corpus.identity(), workload.config.data.document_mask, shape.rope_theta, shape.rope_scaling
        digest = hashlib.sha256(repr(task).encode()).hexdigest()[:16]
        self.watch.expect(digest, workload.config.train.global_batch_size)

    def observe(self, result: StepResult, is_sane: bool) -> bool:
        """Takes each step's result. Returns whether the step is healthy: sane, and not part of a rise of the loss.

        Results arrive up to `log.every_steps` steps late, and a rollback discards the steps in between too.
        """
        if self.must_act:  # Steps that were read together with the one that showed the spike.
            return False
        watch = self.watch
        began_before = watch.began
        was_in_spike = watch.in_spike
        watch.observe(result.step, result.loss, is_sane)
        self._spare_last_checkpoint()

        saved_step = self.saver.saved_step
        if watch.began is None and saved_step is not None and saved_step < result.step:
            self.parent.release()  # The branch now has a checkpoint of its own to go back to.
        if watch.in_spike and not was_in_spike:
            console.warn(f"{self._describe()} Checkpoints from before it are kept until the run recovers.")
            self.note("spike", step=watch.began, level=watch.level, losses=watch.high)
        elif was_in_spike and not watch.in_spike:
            console.say(f"By step {result.step}, the loss has recovered from the spike of step {began_before}.")
            self.note("recovered", step=result.step, spike_step=began_before)
        return watch.began is None

    @property
    def must_act(self) -> bool:
        return self.watch.in_spike and self.job.config.train.on_spike != "warn"

    def act(self, step: int) -> None:
        """Stores the decision to roll back, or raises why the run ends. All ranks call it."""
        self.saver.wait_for_save_and_pruning()
        rollback = self.cpu_group.on_first(lambda: self._decide(step))
        console.warn(f"Rolling back to step {rollback.to_step}, past the data of {rollback.skip_steps} steps.")

    def _spare_last_checkpoint(self) -> None:
        """Keeps a checkpoint of the step just before a rise of the loss from being pruned.

        Pruning keeps checkpoints that a healthy step has followed. None follows this one, so it has to be named.
        """
        began = self.watch.began
        self.saver.spare(began - 1 if began else None)

    def _describe(self) -> str:
        losses = ", ".join("nan" if loss is None else f"{loss:.4g}" for loss in self.watch.high)
        before = "" if self.watch.level is None else f" from about {self.watch.level:.4g}"
        return f"The loss has spiked at step {self.watch.began}:{before} to {losses}."

    def _decide(self, step: int) -> Rollback:
        targets = self._targets()
        if not targets:
            self._end(
                step,
                "No checkpoint from before it is left to go on from: there is none, or its stage's data is gone, or "
                "its stage does not suit these devices. To go on regardless, set train.on_spike=warn.",
            )
        if self.job.config.train.on_spike == "stop":
            self._end(
                step,
                f"Stopping, because train.on_spike is stop. To go back, {self._way_back(step, targets[0])}. "
                "To go on through the spike, set train.on_spike=warn.",
            )
        tried = self._tries_so_far(targets[0])
        if len(tried) >= len(_TRIES):
            self._end(
                step,
                f"Giving up: {len(tried)} rollbacks have skipped the data of {sum(each.skip_steps for each in tried)} "
                "steps, and it has come back each time. So a stretch of bad data is unlikely to be the cause. Lower "
                "the learning rate, or look for a faulty device or source. trainer show prints what a step has read.",
            )

        this_try = _TRIES[len(tried)]
        target = targets[min(this_try.older_checkpoints, len(targets) - 1)]
        rollback = Rollback(
            number=self.rollback_count + 1,
            to_step=target,
            skip_steps=step - target + this_try.further_steps,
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

    def _way_back(self, step: int, target: int) -> str:
        """Says how the user can roll back. The command needs a checkpoint, which the run's first step may lack."""
        if target not in self.saver.store.steps():
            return "set train.on_spike=rollback"
        folder = shlex.quote(self.job.config.checkpoint.dir)
        return f"run trainer rollback {folder} --to {target} --skip-steps {step - target}"

    def _targets(self) -> list[int]:
        """Returns the steps to which the run can go back, newest first."""
        store = self.saver.store
        steps = []
        for step in store.current_steps():
            with contextlib.suppress(DamagedError):
                if step < (self.watch.began or 0) and step not in self.saver.damaged_steps:
                    steps.append(open_checkpoint(store.folder(step)).manifest.step)
        if not steps and self.run_began_after is not None and not self.parent.is_gone():
            steps = [self.run_began_after]
        return list(filter(self._can_go_on_from, steps))

    def _can_go_on_from(self, step: int) -> bool:
        """A phase that was over at this start need not have its data any more, nor suit these nodes."""
        try:
            replace(self.job, steps_done=step).check_workloads()
        except InputError:
            return False
        needed_then = set(sources_of(self.job.config, step + 1))
        opened_now = set(sources_of(self.job.config, self.job.steps_done + 1))
        return not any(map(is_gone, needed_then - opened_now))

    def _tries_so_far(self, target: int) -> list[Rollback]:
        """Returns the automatic rollbacks that have already been tried against this spike, newest first."""
        tried: list[Rollback] = []
        began = self.watch.began or 0
        for rollback in reversed(self.rollbacks):
            has_saved_since = target > rollback.to_step
            has_got_further = began > rollback.from_step
            was_for_another_spike = has_saved_since and has_got_further
            if not rollback.automatic or was_for_another_spike:
                break
            tried.append(rollback)
        return tried

    def _end(self, step: int, why: str) -> NoReturn:
        self.note("stopped", step=step, spike_step=self.watch.began)
        raise DivergedError(f"{self._describe()} {why}")
