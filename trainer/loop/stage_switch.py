"""Takes a rank from one stage of the run into the next."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.backends.base import Backend
from trainer.config.phases import Phase
from trainer.data.run_data import RunData
from trainer.loop.spike_guard import SpikeGuard
from trainer.plan.run_plan import Course
from trainer.util import console

Evaluate = Callable[[Callable[[], bool]], dict[str, Any]]


@dataclass
class StageSwitch:
    backend: Backend
    course: Course
    data: RunData
    guard: SpikeGuard
    evaluate: Callable[..., dict[str, Any]]  # `evaluation.evaluate`, without its sources and `stopping`.

    def after(self, step: int) -> Phase | None:
        """Returns the stage that begins after a step, if one does."""
        return next((stage for stage in self.data.stages if step and stage.after_step == step), None)

    def enter(self, step: int) -> Evaluate | None:
        """Prepares for the stage that has this step. Returns its evaluation, if it holds data out."""
        job, corpus = self.backend.job.at(step), self.data.at(step)
        self.backend.prepare_for(job)
        task = corpus.identity(), job.config.data.document_mask, job.shape.rope_theta, job.shape.rope_scaling
        self.guard.watch.expect(
            hashlib.sha256(repr(task).encode()).hexdigest()[:16], job.config.train.global_batch_size
        )
        if stage := self.after(step - 1):
            changes = ", ".join(f"{key}={value}" for key, value in stage.changes.items())
            console.say(f"A new stage begins after step {stage.after_step}: {changes}.")
            self.guard.note("stage", step=stage.after_step, changes=stage.changes)
        return functools.partial(self.evaluate, corpus.held_out) if corpus.held_out else None
