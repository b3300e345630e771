"""All that the trainer takes from PyTorch Lightning. No other module imports it.

Lightning runs the loop over steps, and calls the user's callbacks. It is told of one CPU device, because with a world
size it would add collectives and host reads of its own to each step. Its batch is a whole step with all micro-batches.
"""

import enum
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import Strategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from trainer.distributed.cpu_group import CpuGroup
from trainer.errors import InputError
from trainer.metric_table import Record, readings, scalars

Callback = pl.Callback
# These would take over what the trainer does itself: saving, showing progress, and changing weights or their updates.
RIVAL_CALLBACKS = (
    pl.callbacks.Checkpoint,
    pl.callbacks.ProgressBar,
    pl.callbacks.ModelSummary,
    pl.callbacks.BaseFinetuning,
    pl.callbacks.BatchSizeFinder,
    pl.callbacks.GradientAccumulationScheduler,
    pl.callbacks.LearningRateFinder,
    pl.callbacks.ModelPruning,
    pl.callbacks.StochasticWeightAveraging,
)


class Verdict(enum.Enum):
    """What follows a step."""

    GO_ON = enum.auto()
    STOP = enum.auto()
    ROLL_BACK = enum.auto()


class Loop(Protocol):
    """What Lightning drives. `trainer.loop.training_loop` has it."""

    @property
    def steps_done(self) -> int: ...

    def run_step(self, batch: Any) -> Any:
        """Trains on a batch, and returns the outcome for `end_step`."""

    def take_records(self) -> list[Record]:
        """Returns the records that have been logged since the last call."""

    def end_step(self, outcome: Any, callback_stops: bool) -> Verdict: ...


class Batches(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


def fit(
    loop: Loop,
    batches: Batches,
    *,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    callbacks: Sequence[Callback],
    cpu_group: CpuGroup,
    max_steps: int,
) -> Verdict:
    """Runs the loop over the batches, and returns the verdict that has ended it."""
    if not len(batches):
        return Verdict.STOP
    module = _StepModule(loop, model, optimizer, cpu_group, callbacks)
    try:
        trainer = _Trainer(
            loop,
            strategy=_RankStrategy(cpu_group),
            accelerator="cpu",
            devices=1,
            plugins=[LightningEnvironment()],  # Otherwise it would guess one from Slurm's or MPI's variables.
            callbacks=list(callbacks),
            max_epochs=1,
            max_steps=max_steps,
            check_val_every_n_epoch=None,  # Evaluations go by steps. EarlyStopping learns that from this.
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        # Lightning's SIGTERM handler ends the loop on each rank alone, which hangs the others. It has no switch.
        connector: Any = trainer._signal_connector
        connector.register_signal_handlers = lambda: None
        trainer.fit(module, batches)
    except MisconfigurationException as error:
        raise InputError(f"Lightning cannot run train.callbacks here: {error}") from error
    return module.verdict


def overridden_hooks(callback: Callback, hooks: Collection[str]) -> list[str]:
    return [hook for hook in hooks if getattr(type(callback), hook) is not getattr(Callback, hook)]


class _Trainer(pl.Trainer):
    def __init__(self, loop: Loop, **settings: Any) -> None:
        self._step_loop = loop
        super().__init__(**settings)

    @property
    def global_step(self) -> int:
        """The run's steps so far, those of earlier starts too. Lightning's own count sees no update of the backends."""
        return self._step_loop.steps_done


class _StepModule(pl.LightningModule):
    """Lightning calls a module's hooks after the callbacks'. So a checkpoint has their state after the step."""

    def __init__(
        self,
        loop: Loop,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        cpu_group: CpuGroup,
        callbacks: Sequence[Callback],
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = model
        self.verdict = Verdict.STOP
        self._loop = loop
        self._optimizer = optimizer
        self._cpu_group = cpu_group
        self._user_callbacks = callbacks
        self._outcome: Any = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._optimizer

    def on_train_start(self) -> None:
        self._show_records()  # That of an evaluation before the first step.
        self.trainer.should_stop = self._any_rank_should_stop()

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor]:
        self._outcome = self._loop.run_step(batch)
        return self._show_records()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.verdict = self._loop.end_step(self._outcome, callback_stops=self._any_rank_should_stop())
        self.trainer.should_stop = self.verdict is not Verdict.GO_ON

    def _show_records(self) -> dict[str, torch.Tensor]:
        """Gives the callbacks the metrics that have just been logged, and returns those."""
        records = self._loop.take_records()
        metrics: dict[str, torch.Tensor] = {}
        if not self._user_callbacks:
            return metrics
        for record in records:
            values = {"step": record["step"], **scalars(record)}
            metrics |= {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
        self.trainer.callback_metrics.update(metrics)
        self.trainer.logged_metrics.update(metrics)
        if any(map(_has_scores, records)):
            for callback in self._user_callbacks:
                callback.on_validation_epoch_end(self.trainer, self)
            for callback in self._user_callbacks:
                callback.on_validation_end(self.trainer, self)
        return metrics

    def _any_rank_should_stop(self) -> bool:
        """A callback may set `should_stop` on one rank only, and that rank would leave the others waiting."""
        if not self._user_callbacks:
            return False
        [stopping_ranks] = self._cpu_group.sum([self.trainer.should_stop])
        return bool(stopping_ranks)


class _RankStrategy(Strategy):
    """The backends place the model and the optimizer themselves, so this leaves both alone."""

    def __init__(self, cpu_group: CpuGroup) -> None:
        super().__init__()
        self._cpu_group = cpu_group
        self.global_rank = cpu_group.rank

    @property
    def root_device(self) -> torch.device:
        return torch.device("cpu")  # Lightning's own tensors stay on the host.

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def setup_environment(self) -> None:
        pass

    def setup(self, trainer: pl.Trainer) -> None:
        self.setup_optimizers(trainer)  # Lightning's own would also move their state to the root device.

    def model_to_device(self) -> None:
        pass

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return batch  # The step moves one micro-batch at a time.

    def barrier(self, name: str | None = None) -> None:
        self._cpu_group.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._cpu_group.broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        [total] = self._cpu_group.sum([float(tensor)])
        return total / self._cpu_group.size if reduce_op in ("mean", "avg") else total

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return torch.stack(self._cpu_group.gather(tensor.cpu()))

    def teardown(self) -> None:
        pass  # Lightning's own would copy the model to the host.


def _has_scores(record: Record) -> bool:
    return any(reading.metric.better and reading.value is not None for reading in readings(record))
