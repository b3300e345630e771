"""A run's state after one step, in host memory, and the manifest that describes it once it is written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.checkpoint.manifest import DataState, FileRecord, Manifest, ScoreRecord
from trainer.config.phases import config_at
from trainer.job import Job
from trainer.model.partition import Tile
from trainer.runs.progress import Progress


@dataclass(kw_only=True)
class Snapshot:
    """One rank's copy of the state. Training goes on while it is written, so it shares nothing that a step changes."""

    progress: Progress
    tiles: list[Tile]
    run_files: Mapping[str, bytes | Iterable[bytes]]  # Only rank 0 has any.
    started_at: float  # By `time.monotonic`.
    data: DataState
    rates: Mapping[int, float]  # `Schedule.fixed_rates`.
    watch: dict[str, Any]  # The fields of `SpikeWatch`.
    rollbacks: int  # How many the run has made.
    scores: dict[str, ScoreRecord]
    baselines: dict[str, dict[str, Any]]
    began_from: str

    def manifest(self, job: Job, files: dict[str, FileRecord], base: dict[str, str] | None) -> Manifest:
        """Describes the checkpoint that has these files. `base` names LoRA's frozen weights."""
        step = self.progress.step
        shape = job.shape_at(step)
        milestone_interval = config_at(job.config, step).checkpoint.keep_every_steps
        return Manifest(
            step=step,
            position=self.progress.position,
            tokens=self.progress.tokens,
            updates=self.progress.updates,
            embedding_only_updates=self.progress.embedding_only_updates,
            milestone=bool(milestone_interval and step % milestone_interval == 0),
            model=shape.to_hf(),
            first_model=None if shape == job.shape else job.shape.to_hf(),
            base=base,
            config=job.config.flat(),
            files=files,
            data=self.data.identity,
            segments=self.data.segments,
            trained_files=self.data.trained_files,
            rates={str(after_step): rate for after_step, rate in self.rates.items()},
            watch=self.watch,
            rollbacks=self.rollbacks,
            scores=self.scores,
            baselines=self.baselines,
            began_from=self.began_from,
        )
