"""How long a stop takes, from the platform's signal to the end of the save."""

from dataclasses import dataclass

from trainer.job import Job, hardware
from trainer.job.grace import grace_warning, micro_batches_in_a_stop
from trainer.job.workload import Workload

ASSUMED_MFU = 0.25
WRITE_BYTES_PER_S = 1e9  # Assumed for each node. A run compares its real saves with the grace period too.


@dataclass(frozen=True)
class StopTime:
    """The two parts of a stop: finishing the micro-batches that are under way, and saving."""

    micro_batches_s: float  # 0 where the device's speed is not known.
    save_s: float

    @classmethod
    def of(cls, job: Job, mfu: float = ASSUMED_MFU) -> "StopTime":
        """Estimates a stop in the phase in which it is slowest."""
        micro_batches_s = max(_micro_batches_s(workload, mfu) for workload in job.workloads())
        save_s = job.checkpoint_bytes / (job.layout.nodes * WRITE_BYTES_PER_S)
        return cls(micro_batches_s, save_s)

    @property
    def total_s(self) -> float:
        return self.micro_batches_s + self.save_s

    def warning(self, grace_s: float | None) -> str | None:
        """Returns a warning if the grace period is too short for the stop."""
        text = grace_warning(self.micro_batches_s, self.save_s, grace_s)
        if not text:
            return None
        return f"{text} This estimate assumes that each node writes {WRITE_BYTES_PER_S / 1e9:g} GB/s."


def _micro_batches_s(workload: Workload, mfu: float) -> float:
    """Returns how long the micro-batches take that are under way at a stop."""
    layout = workload.layout
    peak = hardware.peak_flops_per_rank(layout.chip, layout.lnc)
    if not peak:
        return 0
    seq_len = workload.config.data.seq_len
    tokens = workload.config.train.micro_batch_size * seq_len
    flops_per_rank = tokens * workload.shape.flops_per_token(seq_len) * layout.dp / layout.world_size
    micro_batch_s = flops_per_rank / (mfu * peak)
    return micro_batches_in_a_stop(layout.backend, layout.accumulation, layout.pp) * micro_batch_s
