"""What a deadline that has passed means for a sweep. As under `train`, it is a mistake only if work is left."""

from entrypoint.platforms.base import Platform
from entrypoint.platforms.deadline import deadline_of
from entrypoint.sweep.definition import Sweep
from entrypoint.sweep.report import Report
from trainer.config.schema import Config
from trainer.config.validate import check_stop_at


def refuse_a_passed_stop_at(config: Config, platform: Platform) -> None:
    """The config's `run.stop_at` may hold the platform's time limit, which is no mistake of the user's."""
    deadline = deadline_of(config, platform)
    if deadline and deadline.is_the_users:
        check_stop_at(config)


def has_come_to_its_end(sweep: Sweep) -> bool:
    """Whether nothing is left but the comparison. A sweep whose checkpoints are out of reach counts as unfinished."""
    try:
        report = Report.read(sweep)
    except OSError:
        return False
    awaits_a_score = any(row.awaits(sweep.metric) for row in report.rows)
    return report.ranking.is_complete and not awaits_a_score
