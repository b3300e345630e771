"""Turns `train.epochs` into a number of steps."""

import math
from fractions import Fraction

from trainer.checkpoint.start_point import StartPoint
from trainer.config.schema import Config
from trainer.data.run_data import RunData
from trainer.data.segments import trained_on
from trainer.plan.sample_plan import with_steps


def config_for_epochs(config: Config, data: RunData, point: StartPoint) -> Config:
    """Sets `train.max_steps` to the step that completes `train.epochs`. An epoch has as many samples as all sources.

    What the run has trained on counts, so a resume or a rollback keeps the end. A branch on new data begins anew.
    """
    [next_segment] = with_steps([], data, point.step, point.step + 1)
    samples_in_an_epoch = sum(stream.samples for stream in next_segment.streams)
    samples_wanted = Fraction(str(config.train.epochs)) * samples_in_an_epoch

    done_by_stream = trained_on(point.saved.history if point.saved else [])
    samples_done = sum(done_by_stream[key] for key in next_segment.stream_keys())
    steps_left = max(0, math.ceil((samples_wanted - samples_done) / next_segment.batch_size))
    return config.updated({"train.max_steps": point.step + steps_left})
