"""What each stage of a run will read and cost, from where its next start would begin."""

from dataclasses import dataclass, replace
from typing import Any

from entrypoint.planning.foresight import holds_examples_here
from entrypoint.planning.layouts import fits
from entrypoint.planning.memory import memory_needed
from trainer.checkpoint.locate import newest_start_point
from trainer.checkpoint.phase_checks import refuse_dropped_stages
from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import phases_from, values_of
from trainer.config.schema import Config
from trainer.config.validate import length_warnings
from trainer.data.local_copies import needs_local_copy
from trainer.data.opened import OpenSources
from trainer.data.run_data import RunData
from trainer.errors import InputError
from trainer.job import Job
from trainer.plan.announcement import advise_on_few_steps
from trainer.plan.run_plan import Course
from trainer.plan.schedule_changes import schedule_after
from trainer.plan.settle import Decided, Settled, settle_job, settle_without_data
from trainer.util import console

_HELD_OUT = ("data.val_path", "data.val_names")


def local_start_point(config: Config) -> StartPoint:
    """Returns what the next start would go on from, as far as that needs no network."""
    resume = config.checkpoint.resume
    point = StartPoint()
    if resume != "never" and not resume.startswith("s3://"):
        is_remote = config.checkpoint.dir.startswith("s3://")
        local = {"checkpoint.dir": f"{config.run.dir}/checkpoints"} if is_remote else {}
        point = newest_start_point(config.updated(local))
    if not point.saved and resume not in ("auto", "never"):
        console.warn(f"{resume} is no checkpoint on this machine, so the plan begins at step 0.")
    return point


@dataclass(frozen=True)
class StagePlan:
    job: Job  # With its `auto` keys decided.
    point: StartPoint  # Where the plan begins.
    data: RunData | None  # If it is at hand.
    choices: str | None  # What was decided, in words.

    @classmethod
    def of(cls, job: Job, point: StartPoint) -> "StagePlan":
        """Decides what a start from `point` would. The plan itself begins after the job's `steps_done`."""
        given = job.config
        settled = _settled(job, point)
        if settled:
            decided: Decided = settled
            point = settled.point
        else:
            decided = settle_without_data(given, point, holds_examples_here, job.layout.kind.has_document_mask)

        config = decided.applied_to(given)
        if config.train.epochs and not settled:
            console.warn(
                f"train.epochs needs the data for the run's length, so the plan takes {config.train.max_steps} steps."
            )
        elif not given.knows_its_length:
            for warning in length_warnings(config, point.step):
                console.warn(warning)
        if settled and not given.knows_its_length:
            advise_on_few_steps(settled)
        if point.saved and point.is_branch:
            refuse_dropped_stages(config, point.saved)

        choices = decided.describe_choices(given)
        if choices and not settled and not point.is_resume:
            choices += "\nThe data is not at hand. If it is small or holds examples, a start may choose otherwise."
        first = point if job.steps_done else StartPoint()
        return cls(replace(job, config=config), first, settled.data if settled else None, choices)

    def stages(self) -> tuple[list[dict[str, Any]], dict[str, float] | None]:
        """Returns each stage that is yet to run, and the passes over each source by the run's end, if it is at hand."""
        config, done = self.job.config, self.job.steps_done
        rates, data, found = schedule_after(config, self.point.saved), self.data, []
        course = data and Course.of(config, data, self.point)
        for stage in phases_from(config, done + 1):
            if not (steps := range(max(done, stage.after_step) + 1, stage.last_step + 1)):
                continue
            job, passes = self.job.at(steps[0]), None
            if course and data:
                before, after = (course.usage(data, step) for step in (steps[0] - 1, steps[-1]))
                last_names = {each.source.name: each.name for each in data.training}
                names = {each.name: last_names[each.source.name] for each in data.at(steps[0]).training}
                passes = {name: after[last][1] - before[last][1] for name, last in names.items()}
            batch, seq_len = job.config.train.global_batch_size, job.config.data.seq_len
            found.append(
                {
                    **{"after_step": steps[0] - 1, "last_step": steps[-1], "changes": stage.changes},
                    **{"global_batch_size": batch, "seq_len": seq_len, "tokens": len(steps) * batch * seq_len},
                    "flops_per_token": job.shape.flops_per_token(seq_len),
                    **{"passes": passes, "memory_bytes": memory_needed(job).total, "fits": fits(job)},
                    "lr": {"first": rates.at(steps[0]), "peak": rates.peak_in(steps), "last": rates.at(steps[-1])},
                }
            )
        return found, {name: used[1] for name, used in course.usage(data).items()} if course and data else None


def _settled(job: Job, point: StartPoint) -> Settled | None:
    """Opens the training data, if it is on this machine. The held-out sources do not matter to a plan."""
    stages = [{key: value for key, value in entry.items() if key not in _HELD_OUT} for entry in job.config.stages]
    config = job.config.updated({"data.val_path": [], "data.val_names": [], "stages": stages})
    from_step = job.steps_done + 1
    if not config.data.path or any(map(needs_local_copy, values_of(config, "data.path", from_step=from_step))):
        return None
    try:
        return settle_job(replace(job, config=config), point, OpenSources(), from_step)
    except InputError as error:
        console.warn(str(error))
        return None


def describe_stages(stages: list[dict[str, Any]]) -> list[str]:
    lines = [f"  {'Steps':<20}{'Batch':>7}{'Length':>8}{'Tokens':>19}{'GiB':>8}  Rate: first, peak, last"]
    for stage in stages:
        steps, rates = (
            f"{stage['after_step'] + 1} to {stage['last_step']}",
            (f"{lr:.3g}" for lr in stage["lr"].values()),
        )
        sizes = f"{stage['global_batch_size']:>7}{stage['seq_len']:>8}{stage['tokens']:>19,}"
        fit = "  (will not fit)" * (stage["fits"] is False)
        lines.append(f"  {steps:<20}{sizes}{stage['memory_bytes'] / 2**30:>8.2f}  {', '.join(rates)}{fit}")
        lines += [f"      {count:.2f} passes over {name}" for name, count in (stage["passes"] or {}).items()]
    return lines
