"""The job: all that the entrypoint has decided, as it is handed to the ranks."""

import functools
import json
from dataclasses import asdict, dataclass, field

from trainer.config.phases import Phase, naming_the_phase, phases_of
from trainer.config.schema import Config
from trainer.job.layout import Layout
from trainer.model.hf_config import overridden_shape, shape_from_hf
from trainer.model.shape import ModelShape


@dataclass(frozen=True)
class History:
    """What a restart needs to know of the job's earlier attempts."""

    job_id: str = ""
    attempts: int = 0
    first_step: int | None = None  # The step after which the job began to train, once it has.
    saved_step: int | None = None  # That of the newest checkpoint that an attempt has saved or resumed.
    owns_run: bool = False  # The lease's record is then this job's, unless another job has taken the run.


@dataclass(frozen=True)
class Job:
    config: Config
    shape: ModelShape
    layout: Layout
    history: History = History()
    steps_done: int = 0  # As far as the entrypoint knows. Stages that are over need not suit this job's devices.
    whole: "Job | None" = field(default=None, compare=False, repr=False)  # If this is the job of one of its stages.
    is_timed: bool = False  # The ranks only time a few micro-batches, for `trainer tune`.
    checkpoints_last: bool = True  # False where they end with the container. No message then calls them saved.
    _by_stage: dict[int, "Job"] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", self.shape.with_lora(self.config.lora))

    def at(self, step: int) -> "Job":
        """Returns the job as it is in a step, with that stage's config, RoPE and accumulation."""
        if self.whole or not self.config.stages:
            return self.whole.at(step) if self.whole else self
        index = sum(stage.last_step < step for stage in self._stages[:-1])
        if index not in self._by_stage:
            self._by_stage[index] = self._job_of(self._stages[index])
        return self._by_stage[index]

    def stage_jobs(self) -> list["Job"]:
        """Returns the job of each stage that is yet to run."""
        ahead = [stage for stage in self._stages if stage.last_step > self.steps_done] or self._stages[-1:]
        return [self.at(stage.last_step) for stage in ahead]

    def distinct_shapes(self) -> list["Job"]:
        """Returns one of those for each set of graphs."""
        return list({str(job.config.graph_shapes()): job for job in self.stage_jobs()}.values())

    def shape_at(self, step: int) -> ModelShape:
        shape = self.shape
        for stage in self._stages:
            if stage.after_step < step and stage.overrides:
                with naming_the_phase(stage.after_step):
                    shape = overridden_shape(shape.to_hf(), stage.overrides, "model.overrides")
        return shape.with_lora(self.config.lora)

    @functools.cached_property
    def _stages(self) -> list[Phase]:
        return phases_of(self.config)

    def _job_of(self, stage: Phase) -> "Job":
        shape = self.shape_at(stage.after_step + 1)
        with naming_the_phase(stage.after_step):
            layout = self.layout.on_same_devices(stage.config, shape)
        return Job(stage.config, shape, layout, self.history, whole=self)

    @property
    def precompiling(self) -> bool:
        return self.config.mode == "precompile"

    @property
    def gathers_once_a_step(self) -> bool:
        """Whether the weights stay whole, and their gradients unsummed, through a step's micro-batches."""
        return self.layout.backend == "neuron" or self.layout.pp > 1 or self.config.parallel.keep_gathered

    @property
    def checkpoint_bytes(self) -> int:
        """The size of one checkpoint: the trained weights and Adam's two moments, in fp32."""
        return 12 * self.shape.trained_count

    def to_json(self) -> str:
        content = {
            "config": self.config.flat(),
            "model": self.shape.to_hf(),
            "layout": asdict(self.layout),
            "history": asdict(self.history),
            "steps_done": self.steps_done,
            "is_timed": self.is_timed,
            "checkpoints_last": self.checkpoints_last,
        }
        return json.dumps(content)

    @classmethod
    def from_json(cls, text: str) -> "Job":
        content = json.loads(text)
        return cls(
            config=Config.from_flat(content["config"]),
            shape=shape_from_hf(content["model"], "the job"),
            layout=Layout(**content["layout"]),
            history=History(**content["history"]),
            steps_done=content["steps_done"],
            is_timed=content["is_timed"],
            checkpoints_last=content["checkpoints_last"],
        )

    def describe(self) -> str:
        if self.config.stages:
            return self.at(self.steps_done + 1).describe()
        layout, train = self.layout, self.config.train
        backend = ", on the native backend" * (layout.device == "neuron" and layout.backend == "native")
        adapters = f", frozen, and {self.shape.trained_count:,} of LoRA," * bool(self.shape.lora)
        return (
            f"{self.shape.parameter_count:,} parameters{adapters} in {layout.precision} on {layout.nodes} x "
            f"{layout.procs_per_node} {layout.device} ranks ({layout.describe_axes()}){backend}. A step is "
            f"{train.global_batch_size} samples of {self.config.data.seq_len} tokens: micro-batch "
            f"{train.micro_batch_size} x accumulation {layout.accumulation} x dp {layout.dp}."
        )
