"""Records the steps that train.profile_steps names, on the first rank of each pipeline stage."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from trainer.distributed.control import RankLink
from trainer.job import Job
from trainer.loop.train_step import TrainStep
from trainer.util import console


@contextlib.contextmanager
def profiling(job: Job, train_step: TrainStep, link: RankLink, step: int) -> Iterator[None]:
    """A trace that cannot be written must not end the run, since each restart would come to the same step."""
    config = job.config
    ranks_in_a_stage = job.layout.world_size // job.layout.pp
    folder = Path(config.run.dir, "profiles", f"step-{step:08d}")
    with contextlib.ExitStack() as profiler:
        if step in config.train.profile_steps:
            link.begin(f"profiling step {step}", slow=True)
            console.say(f"Profiling step {step} into {folder}.")
            if train_step.groups.cpu_group.rank % ranks_in_a_stage == 0:
                with _warning_of_errors(step):
                    folder.mkdir(parents=True, exist_ok=True)
                    profiler.enter_context(train_step.backend.profile(folder))
        yield
        with _warning_of_errors(step):
            profiler.close()


@contextlib.contextmanager
def _warning_of_errors(step: int) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        console.warn(f"Step {step} has no profile: {error}")
