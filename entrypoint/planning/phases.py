"""What each phase of a run will read and cost, from where its next start would begin."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from entrypoint.planning.also_train import UNKNOWN_ALSO_TRAIN, with_foreseen_also_train
from entrypoint.planning.foresight import holds_examples_here
from entrypoint.planning.layouts import fits
from entrypoint.planning.memory import memory_needed
from trainer.checkpoint.locate import newest_start_point
from trainer.checkpoint.phase_checks import refuse_dropped_stages
from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import ALSO_TRAIN, Phase, values_of
from trainer.config.schema import Config
from trainer.config.validate import length_warnings
from trainer.data.local_copies import is_on_a_disk
from trainer.data.opened import OpenSources
from trainer.errors import InputError
from trainer.job import Job
from trainer.plan.announcement import advise_on_few_steps
from trainer.plan.defaults import with_default_first_evaluation
from trainer.plan.finished import Finished
from trainer.plan.run_plan import RunPlan
from trainer.plan.settle import Decided, Settled, settle_job, settle_without_data
from trainer.util import console

_HELD_OUT = ("data.val_path", "data.val_names")


def local_start_point(config: Config) -> StartPoint:
    """Returns what the next start would go on from, as far as that needs no network."""
    resume = config.checkpoint.resume
    point = StartPoint()
    if resume != "never" and not resume.startswith("s3://"):
        if config.checkpoint.dir.startswith("s3://"):
            config = config.updated({"checkpoint.dir": f"{config.run.dir}/checkpoints"})
        point = newest_start_point(config)
    if not point.saved and resume not in ("auto", "never"):
        console.warn(f"{resume} is no checkpoint on this machine, so the plan begins at step 0.")
    return point


@dataclass(frozen=True)
class Outlook:
    """What a job would do from its next start on."""

    job: Job  # With its `auto` keys decided.
    point: StartPoint  # Where the plan begins.
    plan: RunPlan
    has_data: bool  # Whether the data is on this machine. Otherwise the plan knows no samples.
    choices: str | None  # What was decided, in words.

    @classmethod
    def of(cls, job: Job, point: StartPoint) -> "Outlook":
        """Decides what a start from `point` would. The plan itself begins after the job's `steps_done`."""
        given = job.config
        job = with_foreseen_also_train(job, point, may_download=False)
        settled = _settled(job, point)
        if settled:
            decided: Decided = settled
            point = settled.point
        else:
            decided = settle_without_data(job.config, point, holds_examples_here, job.layout.kind.has_document_mask)

        config = decided.applied_to(given)
        if not given.knows_its_length:
            _remark_on_the_length(config, point, settled)
        if point.saved and point.is_branch:
            refuse_dropped_stages(config, point.saved)
            knows_the_last_step = settled or config.knows_its_length
            if knows_the_last_step and config.train.max_steps <= point.step:
                raise Finished.of(config.train, point.step, point.saved.tokens).error_for_a_branch()

        choices = decided.describe_choices(given)
        if choices and not settled and not point.is_resume:
            choices += "\nThe data is not on this machine. Training may choose other defaults once it has read it."
        if ALSO_TRAIN in config.undecided:
            choices = "\n".join(filter(None, [choices, UNKNOWN_ALSO_TRAIN]))
        first = point if job.steps_done else StartPoint()
        plan = RunPlan.of(config, first, settled.data if settled else None)
        return cls(replace(job, config=config), first, plan, has_data=bool(settled), choices=choices)

    def phases(self) -> list[dict[str, Any]]:
        """Returns each phase that is yet to run, as `plan --json` prints it."""
        steps_done = self.job.steps_done
        ahead = [phase for phase in self.plan.phases if phase.last_step > steps_done]
        return [self._describe(phase, passes) for phase, passes in zip(ahead, self._passes_in_each(ahead), strict=True)]

    def passes(self) -> dict[str, float] | None:
        """Returns the passes over each source by the run's end, if the data is at hand."""
        if not self.has_data:
            return None
        return {name: usage.passes for name, usage in self.plan.samples.usage().items()}

    def _passes_in_each(self, phases: list[Phase]) -> Iterator[dict[str, float] | None]:
        """Yields the passes over each source that a phase has yet to make, or None without the data."""
        if not self.has_data:
            yield from [None] * len(phases)
            return
        bounds = [self.job.steps_done, *(phase.last_step for phase in phases)]
        for phase, by_path in zip(phases, self.plan.samples.passes_between(bounds), strict=True):
            sources = self.plan.samples.data.at(phase.last_step).training
            yield {samples.name: by_path.get(samples.source.name, 0.0) for samples in sources}

    def _describe(self, phase: Phase, passes: dict[str, float] | None) -> dict[str, Any]:
        steps = phase.steps_between(self.job.steps_done, phase.last_step)
        workload = self.job.workload_at(steps[0])
        batch_size = phase.config.train.global_batch_size
        seq_len = phase.config.data.seq_len
        return {
            "after_step": steps[0] - 1,
            "last_step": steps[-1],
            "changes": phase.changes,
            "global_batch_size": batch_size,
            "seq_len": seq_len,
            "tokens": len(steps) * batch_size * seq_len,
            "flops_per_token": workload.shape.flops_per_token(seq_len),
            "passes": passes,
            "memory_bytes": memory_needed(workload).total,
            "fits": fits(workload),
            "lr": {
                "first": self.plan.lr_at(steps[0]),
                "peak": self.plan.schedule.peak_in(steps),
                "last": self.plan.lr_at(steps[-1]),
            },
        }


def _remark_on_the_length(config: Config, point: StartPoint, settled: Settled | None) -> None:
    """Gives the warnings that had to wait until the run's length was decided."""
    if config.train.epochs and not settled:
        steps = config.train.max_steps
        console.warn(f"train.epochs needs the data for the run's length, so the plan takes {steps} steps.")
        return
    for warning in length_warnings(config, point.step):
        console.warn(warning)
    if settled:
        advise_on_few_steps(settled)


def _settled(job: Job, point: StartPoint) -> Settled | None:
    """Opens the training data, if it is on this machine. The held-out sources may lie elsewhere, and are left out."""
    config = _without_held_out_sources(with_default_first_evaluation(job.config, point))
    from_step = job.steps_done + 1
    paths = values_of(config, "data.path", from_step=from_step)
    if not config.data.path or not all(map(is_on_a_disk, paths)):
        return None
    try:
        return settle_job(replace(job, config=config), point, OpenSources(), from_step)
    except InputError as error:
        console.warn(str(error))
        return None


def _without_held_out_sources(config: Config) -> Config:
    entries = [{key: value for key, value in entry.items() if key not in _HELD_OUT} for entry in config.stages]
    return config.updated({"data.val_path": [], "data.val_names": [], "stages": entries})
