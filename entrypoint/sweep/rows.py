"""Reads how far a run of a sweep has come, and what it has reached."""

import math
import statistics
from dataclasses import dataclass, field, replace

from entrypoint.report.summary import Summary, read_summary
from entrypoint.sweep.definition import TRAIN_LOSS, Member
from entrypoint.sweep.keys import changed_keys, deciding_settings
from entrypoint.sweep.run_record import RunRecord, State
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.store import CheckpointStore
from trainer.config.phases import config_at
from trainer.config.validate import evaluates
from trainer.metric_table import MEASURED_ON, readings
from trainer.runs.folder import read_saved_config
from trainer.storage.folder import open_folder

_LAST_SHARE = 0.1  # Of a run's steps. Their mean loss has far less noise than the last step's.
_AS_GOOD_AS_A_GUESS = 1e-3  # In nats.


@dataclass(frozen=True)
class FinalScore:
    value: float | None  # None if it is not finite.
    data: str  # A digest of what it was measured on.


@dataclass(frozen=True, kw_only=True)
class Row:
    member: Member
    state: State
    message: str = ""  # Why the run has this state.
    record: RunRecord | None = None
    summary: Summary | None = None
    scores: dict[str, FinalScore] = field(default_factory=dict)  # At the end of the schedule, by their flat names.

    @property
    def manifest(self) -> Manifest | None:
        """That of the newest checkpoint."""
        return self.summary.checkpoint.manifest if self.summary and self.summary.checkpoint else None

    @property
    def tokens(self) -> int:
        return (self.summary and self.summary.newest("tokens")) or 0

    @property
    def training_s(self) -> float:
        return self.summary.training_s if self.summary else 0.0

    @property
    def starts(self) -> int:
        """How often ranks have begun to train this run."""
        return sum(event["event"] == "started" for event in self.summary.events) if self.summary else 0

    @property
    def has_a_result(self) -> bool:
        """Whether anything of this run would be kept. A run without a result begins anew in any case."""
        return self.manifest is not None or self.state in (State.DIVERGED, State.RUNNING)

    @property
    def is_over(self) -> bool:
        """Whether no further command starts this run. Memory may be had on other devices, or with other settings."""
        return self.state in (State.FINISHED, State.DIVERGED, State.CHANGED)

    def awaits(self, metric: str) -> bool:
        """Whether the run lacks this score only because a stop has dropped the evaluation of its last step."""
        if metric == TRAIN_LOSS or self.state != State.FINISHED or not self.manifest:
            return False
        last_config = config_at(self.manifest.run_config, self.manifest.step)
        return evaluates(last_config) and self.scores.keys() <= {TRAIN_LOSS}

    def value_of(self, metric: str) -> float | None:
        score = self.scores.get(metric)
        return score.value if score else None


def read_row(member: Member) -> Row:
    record = RunRecord.read(member.checkpoint_dir)
    summary = _summary(member)
    row = Row(member=member, state=State.WAITING, record=record, summary=summary)
    if summary and record and record.settled:
        changed = changed_keys(record.settled, deciding_settings(summary.settings))
        if changed:
            return replace(row, state=State.CHANGED, message=f"trainer train has changed its {', '.join(changed)}.")
    if summary and row.manifest and row.manifest.step >= summary.max_steps:
        return _at_its_end(row, summary, row.manifest)
    if record and record.ending in (State.DIVERGED, State.OUT_OF_MEMORY, State.FAILED):
        return replace(row, state=record.ending, message=record.message)
    if summary and summary.state == "running":
        return replace(row, state=State.RUNNING)
    return replace(row, state=State.STOPPED) if summary else row


def _summary(member: Member) -> Summary | None:
    """The checkpoints carry the run's files, for a node or a later job that does not have its run.dir."""
    if read_saved_config(open_folder(member.folder)):
        return read_summary(member.folder)
    has_checkpoints = CheckpointStore(open_folder(member.checkpoint_dir)).current_steps()
    return read_summary(member.checkpoint_dir) if has_checkpoints else None


def _at_its_end(row: Row, summary: Summary, manifest: Manifest) -> Row:
    """A run can diverge and still come to its last step, since by default a spike only draws a warning."""
    train_loss = _last_mean_loss(summary)
    scores = {TRAIN_LOSS: FinalScore(train_loss, _training_mix(manifest))} | _final_scores(row, summary, manifest)
    row = replace(row, state=State.FINISHED, scores=scores)

    ends_in_a_spike = not summary.saved[0].good
    if ends_in_a_spike and not _beats_a_blind_guess(train_loss, manifest):
        return replace(row, state=State.DIVERGED, message="Its loss has spiked, and ends no better than a blind guess.")
    if "val_loss" in scores and scores["val_loss"].value is None:
        return replace(row, state=State.DIVERGED, message="Its last held-out loss is not finite.")
    if train_loss is None and not _beats_a_blind_guess(row.value_of("val_loss"), manifest):
        return replace(row, state=State.DIVERGED, message="Its last steps were not finite, and none was applied.")
    return row


def _beats_a_blind_guess(loss: float | None, manifest: Manifest) -> bool:
    blind_guess = math.log(manifest.model["vocab_size"])
    return loss is not None and loss <= blind_guess - _AS_GOOD_AS_A_GUESS


def _last_mean_loss(summary: Summary) -> float | None:
    own_steps = summary.max_steps - summary.began_after
    after_step = summary.max_steps - math.ceil(_LAST_SHARE * own_steps)
    losses = [record["loss"] for record in summary.metrics if record["step"] > after_step]
    finite = [loss for loss in losses if loss is not None]
    return statistics.fmean(finite) if finite else None


def _training_mix(manifest: Manifest) -> str:
    """Returns what the training loss is of. The seed decides only the order of those samples."""
    identity = {key: value for key, value in manifest.data.items() if key not in ("run.seed", "files")}
    last_config = config_at(manifest.run_config, manifest.step)
    return repr((sorted(identity.items()), last_config.data.document_mask))


def _final_scores(row: Row, summary: Summary, manifest: Manifest) -> dict[str, FinalScore]:
    """Returns the scores of the last step. Those of an earlier step would belong to an unfinished schedule."""
    late = row.record.late_evaluation if row.record else None
    if summary.standing.step == manifest.step:
        scores = summary.standing.scores
        digests = {name: score["data"] for name, score in manifest.scores.items()}
    elif late:
        scores = [reading for reading in readings(late) if reading.metric.better]
        digests = late[MEASURED_ON]
    else:
        return {}
    return {score.name: FinalScore(score.value, digests.get(score.name, "")) for score in scores}
