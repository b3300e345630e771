"""Precompile mode's few steps. They reach every graph of a run, write nothing, and trust no value from the device."""

from dataclasses import dataclass
from typing import Any

from trainer.backends.base import Backend
from trainer.batches import Batch
from trainer.distributed.control import RankLink
from trainer.errors import Status
from trainer.lightning import Callback, Trainer
from trainer.loop.health import CompileWatch
from trainer.loop.step import WARM_UP_STEPS, Pretraining
from trainer.util import console

_MICRO_BATCHES = 2  # For each rank of a pipeline: a first and a later one. More would trace the same again.


def precompile_steps(backend: Backend, link: RankLink) -> Status:
    """Runs the steps on zeros, for each stage with graphs of its own.

    That covers a resume and a rollback too, which load their state through the same calls.
    """
    job = backend.job
    link.begin("precompiling", slow=True)
    for number, stage_job in enumerate(job.distinct_shapes()):
        console.say(f"Precompiling for {stage_job.describe()}")
        backend.prepare_for(stage_job)
        if number == 0:
            backend.load_state({}, updates=0)
        _run_steps(backend, link)
    if job.layout.backend == "native":  # TorchNeuron compiles in the background.
        backend.synchronize()
    CompileWatch(backend).check(0, expected=True)
    return Status.DONE


def _run_steps(backend: Backend, link: RankLink) -> None:
    job, module = backend.job, Pretraining(backend, 0, link.beat)
    size = job.config.train.micro_batch_size

    def batch(micro_batches: int) -> Batch:
        return Batch.of_zeros(micro_batches, size, job.config.data.seq_len, job.config.data.document_mask)

    steps = [batch(_MICRO_BATCHES * job.layout.pp) for _ in range(WARM_UP_STEPS + 1)]
    module.fit(iter(steps), _OtherGraphs(module, [batch(1), batch(1)]))


@dataclass(eq=False)
class _OtherGraphs(Callback):
    """Reaches what a run does between its steps: a read, an evaluation and a snapshot."""

    module: Pretraining
    held_out: list[Batch]

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        backend = self.module.backend
        backend.read([outputs["update"].report])
        if batch_idx + 1 == WARM_UP_STEPS:
            self.module.held_out_loss(self.held_out)
            backend.snapshot()
