"""Scores the held-out sources and the tasks, during a run."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from trainer.batches import MicroBatch
from trainer.checkpoint.manifest import ScoreRecord
from trainer.checkpoint.saver import is_multiple
from trainer.distributed.control import RankLink
from trainer.distributed.stop_agreement import StopAgreement
from trainer.errors import StoppedError
from trainer.evaluation.changes import Baselines, evaluation_fields, first_value, measured_data, with_new_baselines
from trainer.evaluation.loss_sums import LossSums
from trainer.evaluation.micro_batches import Share, task_micro_batches
from trainer.evaluation.scores import PARTS, Score, held_out_scores, source_digest, task_digest, task_scores
from trainer.job import Job
from trainer.loop.best_step import BestStep
from trainer.loop.evaluation_inputs import EvaluationInputs
from trainer.loop.health import CompileWatch
from trainer.loop.held_out_feed import HeldOutFeed
from trainer.loop.s3_feed import S3Feed
from trainer.loop.train_step import TrainStep
from trainer.metric_table import CHANGES, Record
from trainer.plan.run_plan import RunPlan
from trainer.util import console


@dataclass(kw_only=True)
class Evaluator:
    """All ranks make the same calls, and get the same results."""

    job: Job
    plan: RunPlan
    inputs: EvaluationInputs
    train_step: TrainStep
    stop: StopAgreement
    link: RankLink
    compile_watch: CompileWatch
    baselines: Baselines
    base_scores: Baselines  # They become the baselines at the first evaluation.
    best_step: BestStep | None  # With `checkpoint.keep_best`.
    error: Exception | None = None  # Why some rank could not read the held-out data. The loop saves, and raises it.
    _newest_step: int | None = None
    _newest_scores: list[Score] = field(default_factory=list)
    _may_compile: bool = True  # Until the first evaluation of a phase has run.

    def enter_phase(self) -> None:
        self._may_compile = True

    def has_data(self, step: int) -> bool:
        return bool(self.inputs.tasks or self.plan.samples.data.at(step).held_out)

    def is_due(self, step: int) -> bool:
        every_steps = self.plan.phase_at(step).config.eval.every_steps
        is_time = is_multiple(step, every_steps) or step == self.plan.config.train.max_steps
        return is_time and self.has_data(step)

    def lacks_baselines(self, step: int) -> bool:
        """Whether this step's phase evaluates anything that the run has not measured in the same way before."""
        seq_len = self.plan.phase_at(step).config.data.seq_len
        digests = {source_digest(samples) for samples in self.plan.samples.data.at(step).held_out}
        digests |= {task_digest(task, seq_len) for task in self.inputs.tasks}
        return not digests <= measured_data(self.baselines)

    def run_at_start(self, step: int) -> Record:
        """Evaluates the weights with which a run or a phase begins after `step`, on the next step's data."""
        return self._fields(step, step + 1, self._measure(step, step + 1))

    def run(self, step: int) -> Record:
        """Evaluates the model after a step. Returns the fields for its record, or none if a stop has cut that short."""
        scores = self._measure(step, step)
        self._newest_step = step
        self._newest_scores = scores
        fields = self._fields(step, step, scores)
        best_step = self.best_step.after(step, scores) if self.best_step and scores else None
        return fields if best_step is None else fields | {"best_step": best_step}

    def scores_at(self, step: int) -> dict[str, ScoreRecord]:
        """Returns what the checkpoint of this step stores of its evaluation, if it had one."""
        if step != self._newest_step:
            return {}
        return {
            score.name: ScoreRecord(value=score.value, data=score.data, start=first_value(score, self.baselines))
            for score in self._newest_scores
            if score.value is not None
        }

    def _fields(self, step: int, data_step: int, scores: list[Score]) -> Record:
        if not scores:
            return {}
        self.baselines = with_new_baselines(self.base_scores | self.baselines, scores, step)
        sources = self.plan.samples.data.at(data_step).held_out
        fields = evaluation_fields(scores, sources, self.inputs.tasks, self.baselines, step)
        fields.setdefault(CHANGES, {})  # `status` tells the records of release 0.2.0 by its absence.
        return fields

    def _measure(self, step: int, data_step: int) -> list[Score]:
        self.link.begin(f"evaluating step {step}", slow=self._may_compile)
        with self.train_step.clock.timing("evaluation"):
            scores = self._scores(data_step)
        if not scores and not self.error:
            console.say(f"A stop has dropped the evaluation of step {step}. trainer eval can score its checkpoint.")
        self.compile_watch.check(step, expected=self._may_compile)
        self._may_compile = False
        return scores

    def _scores(self, data_step: int) -> list[Score]:
        """Returns all scores on the data of that step's phase, or none after a stop or an error."""
        groups = self.train_step.groups
        workload = self.job.workload_at(data_step)
        seq_len = workload.config.data.seq_len
        share = Share(workload.config.train.micro_batch_size, groups.dp_rank, groups.layout.dp)

        sources = self.plan.samples.data.at(data_step).held_out
        source_sums = [LossSums(PARTS, self.inputs.text_sizes) for _ in sources]
        try:
            for samples, sums in zip(sources, source_sums, strict=True):
                self._add_losses(self._feed.parcels(samples, share), sums)
        except StoppedError:
            return []
        tasks = self.inputs.tasks
        task_sums = [LossSums(len(task.request_lengths)) for task in tasks]
        for task, sums in zip(tasks, task_sums, strict=True):
            self._add_losses([task_micro_batches(task, seq_len, workload.packs_requests, share)], sums)

        is_unreadable = bool(sources) and self._feed.error is not None
        stopped_ranks, unreadable_ranks = groups.cpu_group.sum([not self.stop.may_begin(), is_unreadable])
        if unreadable_ranks:
            self.error = next(filter(None, groups.cpu_group.gather(self._feed.error)))
        if stopped_ranks or unreadable_ranks:
            return []
        scores = held_out_scores(sources, source_sums)
        for task, sums in zip(tasks, task_sums, strict=True):
            scores += task_scores(task, -sums.losses, seq_len)
        return scores

    def _add_losses(self, parcels: Iterable[Iterator[MicroBatch]], sums: LossSums) -> None:
        self.train_step.evaluate(map(self._until_a_stop, parcels), sums)

    def _until_a_stop(self, parcel: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        """After a signal the save comes first: the platform may be counting seconds."""
        # An evaluation frees the weights after each parcel, so each parcel's first micro-batch gathers them again.
        gathers_once = self.train_step.backend.runner.workload.gathers_once_a_step
        for number, micro_batch in enumerate(parcel):
            if not self.stop.may_begin(copies_meet=number == 0 or not gathers_once):
                return
            yield micro_batch

    @functools.cached_property
    def _feed(self) -> HeldOutFeed:
        return HeldOutFeed(S3Feed.for_data(self.plan.samples.data, self.train_step.groups, self.link))
