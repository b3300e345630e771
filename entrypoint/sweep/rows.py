"""Reads how far a run of a sweep has come, and what it has reached."""

from dataclasses import dataclass, replace

from entrypoint.report.summary import Summary, read_summary
from entrypoint.sweep.definition import TRAIN_LOSS, Member
from entrypoint.sweep.keys import changed_keys, deciding_settings
from entrypoint.sweep.result import FinalScore, Result
from entrypoint.sweep.run_record import RunRecord, State
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.store import CheckpointStore
from trainer.config.phases import config_at
from trainer.config.validate import evaluates
from trainer.runs.folder import read_saved_config
from trainer.storage.folder import open_folder


@dataclass(frozen=True, kw_only=True)
class Row:
    member: Member
    state: State
    message: str = ""  # Why the run has this state.
    record: RunRecord | None = None
    summary: Summary | None = None
    result: Result | None = None  # If the run has come to the end of its schedule.

    @property
    def scores(self) -> dict[str, FinalScore]:
        return self.result.scores if self.result else {}

    @property
    def manifest(self) -> Manifest | None:
        """That of the newest checkpoint."""
        return self.summary.checkpoint.manifest if self.summary and self.summary.checkpoint else None

    @property
    def step(self) -> int:
        if self.result:
            return self.result.steps
        return self.summary.step if self.summary else 0

    @property
    def tokens(self) -> int:
        if self.result:
            return self.result.tokens
        return (self.summary and self.summary.newest("tokens")) or 0

    @property
    def training_s(self) -> float:
        if self.result:
            return self.result.training_s
        return self.summary.training_s if self.summary else 0.0

    @property
    def starts(self) -> int:
        """How often ranks have begun to train this run."""
        return sum(event["event"] == "started" for event in self.summary.events) if self.summary else 0

    @property
    def is_kept(self) -> bool:
        """Whether anything of this run counts for the next command. Any other run begins anew."""
        return self.manifest is not None or self.state in (State.FINISHED, State.DIVERGED, State.RUNNING)

    @property
    def is_over(self) -> bool:
        """Whether no further command starts this run. Memory may be had on other devices, or with other settings."""
        return self.state in (State.FINISHED, State.DIVERGED, State.CHANGED)

    def awaits(self, metric: str) -> bool:
        """Whether the run lacks this score only because a stop has dropped the evaluation of its last step."""
        if metric == TRAIN_LOSS or self.state != State.FINISHED or not self.manifest:
            return False
        if self.manifest.step != self.step:  # It has been trained further, so that step can no longer be scored.
            return False
        last_config = config_at(self.manifest.run_config, self.manifest.step)
        return evaluates(last_config) and self.scores.keys() <= {TRAIN_LOSS}

    def value_of(self, metric: str) -> float | None:
        return self.result.value_of(metric) if self.result else None


def read_row(member: Member) -> Row:
    record = RunRecord.read(member.checkpoint_dir)
    summary = _summary(member)
    row = Row(member=member, state=State.WAITING, record=record, summary=summary)
    recorded_result = record.result if record else None

    changed = ", ".join(_changed_by_train(record, summary))
    if changed and recorded_result:
        remark = f"trainer train has since changed its {changed}. The table shows the result from before that."
        return _with_result(row, recorded_result, remark)
    if changed:
        return replace(row, state=State.CHANGED, message=f"trainer train has changed its {changed}.")
    if summary and row.manifest and row.manifest.step >= summary.max_steps:
        late_evaluation = record.late_evaluation if record else None
        return _with_result(row, Result.of(summary, row.manifest, late_evaluation))
    if recorded_result and not row.manifest:
        return _with_result(row, recorded_result, "Its checkpoints have been deleted.")

    if record and record.ending in (State.DIVERGED, State.OUT_OF_MEMORY, State.FAILED):
        return replace(row, state=record.ending, message=record.message)
    if summary and summary.state == "running":
        return replace(row, state=State.RUNNING)
    return replace(row, state=State.STOPPED) if summary else row


def _changed_by_train(record: RunRecord | None, summary: Summary | None) -> list[str]:
    """Returns the deciding keys that differ from those with which the sweep has left the run."""
    if not (summary and record and record.settled):
        return []
    return changed_keys(record.settled, deciding_settings(summary.settings))


def _summary(member: Member) -> Summary | None:
    """The checkpoints carry the run's files, for a node or a later job that does not have its run.dir."""
    if read_saved_config(open_folder(member.folder)):
        return read_summary(member.folder)
    has_checkpoints = CheckpointStore(open_folder(member.checkpoint_dir)).current_steps()
    return read_summary(member.checkpoint_dir) if has_checkpoints else None


def _with_result(row: Row, result: Result, remark: str = "") -> Row:
    divergence = result.sign_of_divergence()
    state = State.DIVERGED if divergence else State.FINISHED
    return replace(row, state=state, result=result, message=divergence or remark)
