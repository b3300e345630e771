"""How many checkpoints a run saves, and how long it waits for them."""

import itertools
import math

from trainer.config.schema import Config
from trainer.job import Job

# Both are assumed. A run compares its real saves with the grace period too.
WRITE_BYTES_PER_S = 1e9  # For each node.
_SNAPSHOT_BYTES_PER_S = 2e9  # For each rank.


def snapshot_seconds(job: Job) -> float:
    """Returns how long a save stalls training, while the state is copied into host memory."""
    return job.checkpoint_bytes / (job.layout.world_size * _SNAPSHOT_BYTES_PER_S)


def write_seconds(job: Job) -> float:
    """Returns how long a checkpoint's files take to write. Only the next save and the job's end wait for that."""
    return job.checkpoint_bytes / (job.layout.nodes * WRITE_BYTES_PER_S)


def count_multiples(steps: range, *intervals: int | None) -> int:
    """Counts the steps that are a multiple of any of the intervals, by inclusion and exclusion."""
    in_use = list(filter(None, intervals))
    count = 0
    for size in range(1, len(in_use) + 1):
        sign = 1 if size % 2 else -1
        for chosen in itertools.combinations(in_use, size):
            common = math.lcm(*chosen)
            count += sign * ((steps.stop - 1) // common - (steps.start - 1) // common)
    return count


def count_saves(config: Config, steps: range, step_s: float) -> int:
    """Counts the saves in some steps of one phase. The last step always saves.

    With `checkpoint.keep_best`, each evaluation is taken to be the best so far.
    """
    checkpoint = config.checkpoint
    intervals = [checkpoint.every_steps, checkpoint.keep_every_steps]
    if checkpoint.keep_best:
        intervals.append(config.eval.every_steps)
    by_step = count_multiples(steps[:-1], *intervals) + 1
    if not (checkpoint.every_minutes and step_s):
        return by_step
    steps_until_overdue = math.ceil(60 * checkpoint.every_minutes / step_s)
    shortest_interval = min(filter(None, intervals), default=steps.stop)
    return by_step + _saves_by_the_clock(steps, shortest_interval, steps_until_overdue)


def _saves_by_the_clock(steps: range, interval: int, steps_until_overdue: int) -> int:
    """Counts the saves that fall between those at multiples of `interval`. Every save sets the clock back."""

    def saves_inside(gap_steps: int) -> int:
        return (gap_steps - 1) // steps_until_overdue

    first_multiple = math.ceil(steps.start / interval) * interval
    multiples = range(first_multiple, steps[-1], interval)
    if not multiples:
        return saves_inside(len(steps))
    before = saves_inside(first_multiple - steps.start + 1)
    between = (len(multiples) - 1) * saves_inside(interval)
    after = saves_inside(steps[-1] - multiples[-1])
    return before + between + after
