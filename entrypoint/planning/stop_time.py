"""How long a stop takes, from the platform's signal to the end of the save."""

from dataclasses import dataclass

from entrypoint.planning.saves import WRITE_BYTES_PER_S, write_seconds
from entrypoint.planning.step_time import known_peak_flops, step_seconds
from trainer.job import Job
from trainer.job.grace import grace_warning, micro_batches_in_a_stop
from trainer.job.workload import Workload


@dataclass(frozen=True)
class StopTime:
    """The two parts of a stop: finishing the micro-batches that are under way, and saving."""

    micro_batches_s: float  # 0 where the device's speed is not known.
    save_s: float

    @classmethod
    def of(cls, job: Job, mfu: float | None = None) -> "StopTime":
        """Estimates a stop in the phase in which it is slowest."""
        micro_batches_s = max(_micro_batches_s(workload, mfu) for workload in job.workloads())
        return cls(micro_batches_s, write_seconds(job))

    @property
    def total_s(self) -> float:
        return self.micro_batches_s + self.save_s

    def warning(self, grace_s: float | None) -> str | None:
        """Returns a warning if the grace period is too short for the stop."""
        text = grace_warning(self.micro_batches_s, self.save_s, grace_s)
        if not text:
            return None
        return f"{text} This estimate assumes that each node writes {WRITE_BYTES_PER_S / 1e9:g} GB/s."


def _micro_batches_s(workload: Workload, mfu: float | None) -> float:
    """Returns how long the micro-batches take that are under way at a stop."""
    layout = workload.layout
    if not known_peak_flops(layout):
        return 0
    # The count of micro-batches has those that drain from a pipeline, so the bubble must not count again.
    busy_s = step_seconds(workload, mfu) * (1 - layout.bubble)
    micro_batch_s = busy_s / layout.accumulation
    return micro_batches_in_a_stop(layout.backend, layout.accumulation, layout.pp) * micro_batch_s
