"""What a rank checks after each step: its saver, its hold on the run, new graphs, slow ranks and a stop's delay."""

import time
from dataclasses import dataclass

from trainer.checkpoint.saver import Saver
from trainer.job.deadline_watch import DeadlineWatch
from trainer.job.grace import micro_batches_in_a_stop
from trainer.job.layout import Layout
from trainer.job.workload import Workload
from trainer.loop.health import CompileWatch
from trainer.loop.timing import StragglerWatch
from trainer.loop.train_step import WARM_UP_STEPS
from trainer.runs.lease import Lease


@dataclass(kw_only=True)
class RankChecks:
    saver: Saver
    deadline: DeadlineWatch
    lease: Lease
    compile_watch: CompileWatch
    straggler_watch: StragglerWatch
    layout: Layout  # The current phase's.
    _steps_in_phase: int = 0  # Of this start.
    _step_began_at: float = 0.0

    def enter(self, workload: Workload) -> None:
        self.layout = workload.layout
        self._steps_in_phase = 0
        self.deadline.enter_phase()

    @property
    def may_compile(self) -> bool:
        """Whether the step that is under way, or else the next, is one of a phase's first."""
        return self._steps_in_phase < WARM_UP_STEPS

    def before_step(self) -> None:
        self._step_began_at = time.monotonic()

    def after_step(self, step: int) -> None:
        self.saver.raise_if_crashed()
        self.lease.check()
        self.compile_watch.check(step, expected=self.may_compile)
        self.straggler_watch.after_step(step, may_have_compiled=self.may_compile)
        if not self.may_compile:
            self.deadline.note_micro_batches(self._stop_delay_s())
        if self._steps_in_phase == WARM_UP_STEPS:
            self.saver.expect_stop_delay(self._stop_delay_s())
        self._steps_in_phase += 1

    def _stop_delay_s(self) -> float:
        """A step at full speed shows how long a stop will wait for the micro-batches that are under way."""
        layout = self.layout
        micro_batch_s = (time.monotonic() - self._step_began_at) / layout.accumulation
        under_way = micro_batches_in_a_stop(layout.backend, layout.accumulation, layout.pp)
        return under_way * micro_batch_s
