"""How a job is spread over its devices, and the arithmetic that has to work out for it."""

from dataclasses import dataclass

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.model.partition import Partition
from trainer.model.shape import ModelShape


@dataclass(frozen=True)
class Layout:
    device: str  # "neuron", or a PyTorch device type.
    nodes: int
    procs_per_node: int
    tp: int
    accumulation: int
    kv_copies: int
    precision: str
    chip: str = ""  # "trn1", "trn2", or a GPU's name.
    lnc: int = 1  # Physical NeuronCores behind one rank.

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs_per_node

    @property
    def dp(self) -> int:
        return self.world_size // self.tp


def derive_layout(
    config: Config, shape: ModelShape, device: str, nodes: int, procs_per_node: int, chip: str = "", lnc: int = 1
) -> Layout:
    tp, train = config.parallel.tp, config.train

    def obstacle(size: int) -> str | None:
        return _tp_obstacle(size, shape, config.data.seq_len, device, procs_per_node)

    if reason := obstacle(tp):
        closest = min((size for size in range(1, tp + 65) if not obstacle(size)), key=lambda size: abs(size - tp))
        raise InputError(f"parallel.tp is {tp}, but {reason}. The nearest valid parallel.tp is {closest}.")

    dp = nodes * procs_per_node // tp
    at_once = dp * train.micro_batch_size
    if train.global_batch_size % at_once:
        closest = max(1, round(train.global_batch_size / at_once)) * at_once
        raise InputError(
            f"train.global_batch_size is {train.global_batch_size}, not a multiple of train.micro_batch_size "
            f"({train.micro_batch_size}) x {dp} data-parallel ranks. The nearest valid size is {closest}."
        )
    precision = ("fp32" if device == "cpu" else "bf16") if train.precision == "auto" else train.precision
    kv_copies = Partition(shape, tp).kv_copies
    return Layout(
        device, nodes, procs_per_node, tp, train.global_batch_size // at_once, kv_copies, precision, chip, lnc
    )


def _tp_obstacle(tp: int, shape: ModelShape, seq_len: int, device: str, procs_per_node: int) -> str | None:
    kv_heads = shape.num_key_value_heads
    if tp > kv_heads and device != "neuron":
        return f"the model has {kv_heads} KV heads, and only the neuron backend replicates them"
    if max(tp, kv_heads) % min(tp, kv_heads):
        return f"the model's {kv_heads} KV heads cannot be shared out evenly"
    for name, size in [
        ("num_attention_heads", shape.num_attention_heads),
        ("intermediate_size", shape.intermediate_size),
        ("data.seq_len", seq_len),
        ("parallel.procs_per_node", procs_per_node),
    ]:
        if size % tp:
            return f"it must divide {name}, which is {size}"
    return None
