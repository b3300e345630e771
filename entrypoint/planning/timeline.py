"""Where a job's time goes, from its start to any later step: compiling, training, evaluating and saving."""

import bisect
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from entrypoint.planning.compiling import compile_seconds
from entrypoint.planning.evaluation import EvaluationSizes, count_evaluations
from entrypoint.planning.saves import count_saves, snapshot_seconds, write_seconds
from entrypoint.planning.step_time import known_peak_flops, model_flops_per_step, step_seconds
from entrypoint.planning.traffic import tokens_per_step
from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import phases_of
from trainer.job import Job
from trainer.job.workload import Workload


@dataclass(frozen=True)
class Stretch:
    """The steps that a start runs in one phase."""

    workload: Workload
    steps: range
    step_s: float  # 0 where the device's speed is not known.
    evaluations: int
    flops_per_evaluation: int
    saves: int

    @property
    def tokens(self) -> int:
        return len(self.steps) * tokens_per_step(self.workload)

    @property
    def training_flops(self) -> int:
        return len(self.steps) * model_flops_per_step(self.workload)

    @property
    def evaluation_flops(self) -> int:
        return self.evaluations * self.flops_per_evaluation

    @property
    def training_s(self) -> float:
        return len(self.steps) * self.step_s

    @property
    def evaluating_s(self) -> float:
        """Evaluations are taken to reach the MFU of the steps."""
        return self.training_s * self.evaluation_flops / self.training_flops


@dataclass(frozen=True)
class Duration:
    training_s: float = 0.0
    compiling_s: float = 0.0
    evaluating_s: float = 0.0
    saving_s: float = 0.0

    @property
    def total_s(self) -> float:
        return sum(astuple(self))

    @property
    def hours(self) -> float:
        return self.total_s / 3600


@dataclass(frozen=True)
class Reached:
    """How far a start gets. Both figures count from the run's beginning."""

    step: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """The time of a job that starts at `point`, and is never interrupted."""

    job: Job  # With its length decided.
    point: StartPoint
    evaluation_sizes: EvaluationSizes
    compile_s: float  # For each set of graphs.
    mfu: float | None = None  # It replaces the speed that follows from the layout.

    @classmethod
    def of(cls, job: Job, point: StartPoint, mfu: float | None = None) -> "Timeline":
        """Reads the job's tasks, and so refuses one that cannot be scored."""
        sizes = EvaluationSizes.of(job)
        return cls(job=job, point=point, evaluation_sizes=sizes, compile_s=compile_seconds(job), mfu=mfu)

    @property
    def peak_flops(self) -> float | None:
        """That of all ranks together. Where it is not known, no time is."""
        per_rank = known_peak_flops(self.job.layout)
        return per_rank * self.job.layout.world_size if per_rank else None

    @property
    def last_step_of_one_command(self) -> int:
        train = self.job.config.train
        if train.stop_after_steps:
            return min(train.max_steps, self.point.step + train.stop_after_steps)
        return train.max_steps

    def stretches(self, last_step: int | None = None) -> list[Stretch]:
        """Returns what the job does in each phase, if it ends after `last_step`. By default, it finishes the run."""
        return list(self._stretches(self.job.config.train.max_steps if last_step is None else last_step))

    def duration(self, last_step: int | None = None) -> Duration:
        """Returns the time until the checkpoint of `last_step` is written. By default, the job finishes the run."""
        stretches = self.stretches(last_step)
        if not stretches:
            return Duration()
        graph_sets = {str(stretch.workload.config.graph_shapes()) for stretch in stretches}
        last_write_s = write_seconds(self.job)
        return Duration(
            training_s=sum(stretch.training_s for stretch in stretches),
            compiling_s=len(graph_sets) * self.compile_s,
            evaluating_s=sum(stretch.evaluating_s for stretch in stretches),
            saving_s=sum(map(self._stalled_by_saves_s, stretches)) + last_write_s,
        )

    def reached_within(self, seconds: float) -> Reached | None:
        """Returns the last step that one command has trained and saved by then, or None if the speed is not known.

        Where the time is too short for any step, that is the step at which the command starts.
        """
        if not self.peak_flops:
            return None
        steps_ahead = range(self.point.step + 1, self.last_step_of_one_command + 1)
        steps_in_time = bisect.bisect_right(steps_ahead, seconds, key=lambda step: self.duration(step).total_s)
        last_step = self.point.step + steps_in_time
        tokens_before = self.point.saved.tokens if self.point.saved else 0
        tokens_added = sum(stretch.tokens for stretch in self.stretches(last_step))
        return Reached(last_step, tokens_before + tokens_added)

    def assumed_mfu(self) -> float | None:
        """Returns the MFU of the steps that are left, over all phases."""
        stretches = self.stretches()
        if self.mfu or not (self.peak_flops and stretches):
            return self.mfu
        flops = sum(stretch.training_flops for stretch in stretches)
        training_s = sum(stretch.training_s for stretch in stretches)
        return flops / (training_s * self.peak_flops)

    def evaluation_share(self) -> float:
        """Returns the evaluations' share of the time. Where the speed is not known, their share of the FLOPs."""
        stretches = self.stretches()
        if not stretches:
            return 0.0
        if self.peak_flops:
            duration = self.duration()
            return duration.evaluating_s / duration.total_s
        evaluation_flops = sum(stretch.evaluation_flops for stretch in stretches)
        training_flops = sum(stretch.training_flops for stretch in stretches)
        return evaluation_flops / (evaluation_flops + training_flops)

    def _stretches(self, last_step: int) -> Iterator[Stretch]:
        for phase in phases_of(self.job.config):
            steps = phase.steps_between(self.point.step, last_step)
            if not steps:
                continue
            workload = self.job.workload_at(steps[0])
            step_s = step_seconds(workload, self.mfu) if self.peak_flops else 0.0
            evaluates = self.evaluation_sizes.has_any(workload)
            yield Stretch(
                workload=workload,
                steps=steps,
                step_s=step_s,
                evaluations=count_evaluations(workload.config, steps, self.point) if evaluates else 0,
                flops_per_evaluation=self.evaluation_sizes.flops(workload),
                saves=count_saves(workload.config, steps, step_s),
            )

    def _stalled_by_saves_s(self, stretch: Stretch) -> float:
        """Each save stalls for its snapshot. If saves come faster than they are written, they also queue up."""
        snapshots_s = stretch.saves * snapshot_seconds(self.job)
        earlier_writes_s = (stretch.saves - 1) * write_seconds(self.job)
        busy_s = stretch.training_s + stretch.evaluating_s
        return snapshots_s + max(0, earlier_writes_s - busy_s)
