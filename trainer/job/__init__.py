"""The job: all that the entrypoint has decided, as it is handed to the ranks."""

import functools
import json
import math
from dataclasses import asdict, dataclass

from trainer.config.phases import Phase, naming_the_phase, phase_index, phases_of
from trainer.config.schema import Config
from trainer.job.layout import Layout
from trainer.job.optimizer_state import state_kinds
from trainer.job.workload import Workload
from trainer.model.config_keys import overridden_shape, shape_from_hf
from trainer.model.shape import ModelShape


@dataclass(frozen=True)
class Attempts:
    """What a restart needs to know of the job's earlier attempts."""

    job_id: str = ""
    count: int = 0  # The attempts before this one.
    began_after: int | None = None  # The step after which the job began to train, once it has.
    saved_step: int | None = None  # That of the newest checkpoint that an attempt has saved or resumed.
    owns_run: bool = False  # The lease's record is then this job's, unless another job has taken the run.

    @property
    def has_trained(self) -> bool:
        return self.began_after is not None


@dataclass(frozen=True)
class Job:
    """The config, the model's shape and the layout of the ranks. It reaches each rank as JSON."""

    config: Config
    shape: ModelShape
    layout: Layout
    attempts: Attempts = Attempts()
    # Phases that are over need not suit this job's devices. The entrypoint sets this only if the run has stages, and
    # a rank sets it again from the checkpoint that it has verified.
    steps_done: int = 0
    is_timed: bool = False  # The ranks only time a few micro-batches, for `trainer tune`.
    checkpoints_are_durable: bool = True  # False where they end with the container. No message then calls them saved.
    records_dir: str | None = None  # Where rank 0 leaves its newest records, for Ray Train.
    # The two parts of a stop, as the entrypoint estimates them. The ranks go by these until they have timed their own.
    estimated_micro_batches_s: float = 0.0
    estimated_save_s: float = 0.0
    has_grown: bool = False  # For the entrypoint alone: it has made the vocabulary larger, to hold the data.

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", self.shape.with_lora(self.config.lora))

    def workload_at(self, step: int) -> Workload:
        """Returns what the devices compute in a step. It raises an InputError if that does not suit them."""
        if not self.config.stages:
            return Workload(self.config, self.shape, self.layout)
        phase = self._phases[phase_index(self._phases, step)]
        shape = self.shape_at(phase.after_step + 1)
        with naming_the_phase(phase.after_step):
            layout = self.layout.on_same_devices(phase.config, shape)
        return Workload(phase.config, shape, layout)

    def workloads(self) -> list[Workload]:
        """Returns the workload of each phase that is yet to run, or that of the last phase if none is."""
        first = phase_index(self._phases, self.steps_done + 1)
        return [self.workload_at(phase.last_step) for phase in self._phases[first:]]

    def check_workloads(self) -> None:
        """Refuses the job if a phase that is yet to run does not suit its devices."""
        self.workloads()

    def distinct_workloads(self) -> list[Workload]:
        """Returns one of those workloads for each set of graphs. If any of a set updates all weights, so does that."""
        by_shapes: dict[str, Workload] = {}
        for workload in self.workloads():
            shapes = str(workload.config.graph_shapes())
            if workload.updates_all or shapes not in by_shapes:
                by_shapes[shapes] = workload
        return list(by_shapes.values())

    def shape_at(self, step: int) -> ModelShape:
        """Returns the model's shape in a step, with the overrides of all phases that have begun by then."""
        shape = self.shape
        for phase in self._phases:
            if phase.after_step < step and phase.overrides:
                with naming_the_phase(phase.after_step):
                    shape = overridden_shape(shape.to_hf(), phase.overrides, "model.overrides")
        return shape.with_lora(self.config.lora)

    @functools.cached_property
    def _phases(self) -> list[Phase]:
        return phases_of(self.config)

    @property
    def precompiling(self) -> bool:
        return self.config.mode == "precompile"

    @property
    def checkpoint_bytes(self) -> int:
        """The size of one checkpoint: the trained weights and the optimizer's state, in fp32."""
        weights = self.shape.trained.values()
        state_count = sum(len(state_kinds(self.config.optim, each)) * math.prod(each.shape) for each in weights)
        return 4 * (self.shape.trained_count + state_count)

    def to_json(self) -> str:
        content = {
            "config": self.config.flat(),
            "model": self.shape.to_hf(),
            "layout": asdict(self.layout),
            "attempts": asdict(self.attempts),
            "steps_done": self.steps_done,
            "is_timed": self.is_timed,
            "checkpoints_are_durable": self.checkpoints_are_durable,
            "records_dir": self.records_dir,
            "estimated_micro_batches_s": self.estimated_micro_batches_s,
            "estimated_save_s": self.estimated_save_s,
        }
        return json.dumps(content)

    @classmethod
    def from_json(cls, text: str) -> "Job":
        content = json.loads(text)
        return cls(
            config=Config.from_flat(content["config"]),
            shape=shape_from_hf(content["model"], "the job"),
            layout=Layout(**content["layout"]),
            attempts=Attempts(**content["attempts"]),
            steps_done=content["steps_done"],
            is_timed=content["is_timed"],
            checkpoints_are_durable=content["checkpoints_are_durable"],
            records_dir=content["records_dir"],
            estimated_micro_batches_s=content["estimated_micro_batches_s"],
            estimated_save_s=content["estimated_save_s"],
        )

    def describe(self) -> str:
        return self.workload_at(self.steps_done + 1).describe()
