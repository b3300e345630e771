"""What a job's devices compute in one phase of the run."""

from dataclasses import dataclass

from trainer.config.schema import Config
from trainer.job.layout import Layout
from trainer.job.optimizer_state import MOMENTUM, state_kinds
from trainer.model.partition import Partition
from trainer.model.shape import ModelShape


@dataclass(frozen=True)
class Workload:
    """It decides the graphs, the memory and the speed. The backends and `plan`'s estimates take nothing else."""

    config: Config  # The phase's, with no `stages`.
    shape: ModelShape  # With the phase's RoPE.
    layout: Layout  # With the phase's accumulation.

    @property
    def gathers_once_a_step(self) -> bool:
        """Whether the weights stay whole, and their gradients unsummed, through a step's micro-batches."""
        return self.layout.backend == "neuron" or self.layout.pp > 1 or self.config.parallel.keep_gathered

    @property
    def updates_all(self) -> bool:
        """Whether the optimizer updates all trained weights, and not only the embedding and the head."""
        return self.config.train.only == "all"

    def updates(self, parameter: str) -> bool:
        """Whether the optimizer updates a trained parameter of `Llama` in this phase."""
        return self.updates_all or self.shape.is_vocabulary(parameter)

    @property
    def uses_muon(self) -> bool:
        return self.config.optim.name == "muon"

    def state_kinds(self, parameter: str) -> tuple[str, ...]:
        """Names the tensors that the optimizer keeps for a trained parameter of `Llama`."""
        return state_kinds(self.config.optim, self.shape.weights_in(parameter)[0])

    def is_by_muon(self, parameter: str) -> bool:
        """Whether Muon updates a trained parameter of `Llama`. AdamW updates the others."""
        return MOMENTUM in self.state_kinds(parameter)

    @property
    def masks(self) -> int:
        """How many masks a micro-batch has. Layers with a sliding window need another than the layers with none."""
        windows = self.shape.windows(self.config.data.seq_len)
        return len(windows if self.config.data.document_mask else windows - {None})

    @property
    def packs_requests(self) -> bool:
        """Whether the requests of tasks share samples, under a mask.

        Where a device compiles each shape, a mask that training lacks would need another graph, and more memory.
        """
        kind = self.layout.kind
        return self.config.data.document_mask or (kind.has_document_mask and not kind.compiles_each_shape)

    @property
    def mask_cause(self) -> str:
        """What messages call the reason for the masks."""
        return "data.document_mask" if self.config.data.document_mask else "the sliding window"

    @property
    def padded_heads(self) -> int:
        """How many query heads the ranks compute beyond the model's, because tp does not divide those."""
        return Partition(self.shape, self.layout.tp).padded_heads

    def describe(self) -> str:
        layout = self.layout
        train = self.config.train
        model = f"{self.shape.parameter_count:,} parameters"
        if self.shape.lora:
            whole = self.shape.parameter_count - self.shape.frozen_count
            frozen = f"of which {whole:,} train whole" if whole else "frozen"
            model += f", {frozen}, and {self.shape.adapter_count:,} of LoRA,"
        ranks = f"{layout.nodes} x {layout.procs_per_node} {layout.device} ranks ({layout.describe_axes()})"
        if layout.device == "neuron" and layout.backend == "native":
            ranks += ", on the native backend"
        optimizer = ", with Muon," if self.uses_muon else ""
        return (
            f"{model} in {layout.precision}{optimizer} on {ranks}. "
            f"A step is {train.global_batch_size} samples of {self.config.data.seq_len} tokens: "
            f"micro-batch {train.micro_batch_size} x accumulation {layout.accumulation} x dp {layout.dp}."
        )
