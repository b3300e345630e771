"""How long a job is assumed to compile."""

import contextlib

from entrypoint.stacks import stack_of
from entrypoint.stacks.precompile import assess_cache
from trainer.job import Job

# For one set of graphs. Neither was measured.
_TRAINIUM_COMPILE_S = 15 * 60
_INDUCTOR_COMPILE_S = 2 * 60


def compile_seconds(job: Job) -> float:
    """Returns the time for each set of graphs. A job that compiles nothing, or finds them precompiled, needs none."""
    if not stack_of(job.layout).compiles(job) or _is_precompiled_here(job):
        return 0.0
    return _TRAINIUM_COMPILE_S if job.layout.device == "neuron" else _INDUCTOR_COMPILE_S


def _is_precompiled_here(job: Job) -> bool:
    if job.config.precompile.cache.startswith("s3://"):  # `plan` uses no network.
        return False
    with contextlib.suppress(OSError):  # The folder may be one that only the nodes can read.
        return any(fits for fits, _ in assess_cache(job))
    return False
