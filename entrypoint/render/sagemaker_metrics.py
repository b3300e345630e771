"""The patterns by which SageMaker finds a job's metrics in its log."""

from collections.abc import Sequence

from trainer.config.phases import phases_of
from trainer.config.schema import Config
from trainer.tasks.files import task_names
from trainer.tracking.lines import metric_patterns
from trainer.util import console

# The limits of CreateTrainingJob.
_MOST_METRICS = 40
_LONGEST_NAME = 255
_LONGEST_PATTERN = 500


def metric_definitions(config: Config) -> list[dict[str, str]]:
    trained: list[str] = []
    held_out: list[str] = []
    for phase in phases_of(config):
        data = phase.config.data
        if len(data.path) > 1:
            trained += data.names or data.path
        held_out += _listed(data.val_path, data.val_names)
        if data.val_fraction:
            held_out += _listed(data.path, data.names)
    patterns = metric_patterns(trained, held_out, task_names(config.eval.tasks))

    fitting = [name for name in patterns if len(name) <= _LONGEST_NAME and len(patterns[name]) <= _LONGEST_PATTERN]
    chosen = fitting[:_MOST_METRICS]
    left_out = [name for name in patterns if name not in chosen]
    if left_out:
        console.note(
            f"SageMaker takes {_MOST_METRICS} metrics, with short names. So {len(left_out)} stand only in the log and "
            f"the trackers, from {left_out[0]} on."
        )
    return [{"Name": name, "Regex": patterns[name]} for name in chosen]


def _listed(paths: Sequence[str], names: Sequence[str]) -> list[str]:
    """Returns the held-out sources that get a line of their own. A single one with no name has only the total."""
    return list(names or (paths if len(paths) > 1 else ()))
