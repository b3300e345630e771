"""Every config key, with its type, default, bounds, meaning and properties."""

import copy
import operator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any, Literal

Property = Literal["shapes_graphs", "same_on_nodes", "data_identity", "used_by_eval", "in_stages", "path"]
AUTO = "auto"
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class PathUse:
    """How the job uses the path in a key. The config makes it absolute, and launch files mount it."""

    written: bool = False
    local: bool = False  # It cannot be on S3.
    or_name: bool = False  # It may also be a built-in name or a hub id, so it is a path only if it exists.
    words: tuple[str, ...] = ()  # Values that are not paths.


_READ, _READ_OR_NAME = PathUse(), PathUse(or_name=True)
_WRITTEN, _WRITTEN_LOCALLY = PathUse(written=True), PathUse(written=True, local=True)


def key(
    default: Any,
    doc: str,
    *,
    shapes_graphs: bool = False,
    same_on_nodes: bool = True,
    data_identity: bool = False,
    used_by_eval: bool = False,
    in_stages: bool = False,
    path: PathUse | None = None,
    by_job: bool = False,
    **bounds: float,
) -> Any:
    """Declares a config key, with all that other code needs to know of it.

    shapes_graphs: A compile cache fits only the runs that have the same value.
    same_on_nodes: Nodes with different values refuse to start. A path may always differ.
    data_identity: It decides which tokens stand at a position, so a resume needs the same value.
    used_by_eval: `eval` and `generate` take it from the checkpoint.
    in_stages: An entry of `stages` may change it, so read it from the step's phase: `RunPlan.phase_at`.
    path: It names a file or a folder.
    by_job: Its default is `auto`, and the job decides the value. Until then, `default` stands in for it.
    bounds: `at_least`, `above`, `at_most` and `below`. Those of a list hold for each item.
    """
    properties = {
        "shapes_graphs": shapes_graphs,
        "same_on_nodes": same_on_nodes and not path,
        "data_identity": data_identity,
        "used_by_eval": used_by_eval,
        "in_stages": in_stages,
        "path": path,
        "by_job": by_job,
    }
    return field(default=default, metadata={"doc": doc, "bounds": bounds, **properties})


@dataclass(frozen=True)
class RunConfig:
    dir: str = key(
        "",
        "Folder for metrics, the resolved config and checkpoints. Default: `runs/<config name>`.",
        used_by_eval=True,
        path=_WRITTEN_LOCALLY,
    )
    seed: int = key(
        0, "Decides the initial weights and the order of the data.", at_least=0, below=2**63, data_identity=True
    )
    max_restarts: int = key(
        3, "Automatic restarts in a row with no new checkpoint between them.", at_least=0, same_on_nodes=False
    )
    hang_timeout_s: float = key(
        600.0, "A rank that finishes no micro-batch for this long has hung.", above=0, same_on_nodes=False
    )
    compile_timeout_s: float = key(
        7200.0,
        "The same limit for slow work: start-up, compiling, loading and waiting for a save.",
        above=0,
        same_on_nodes=False,
    )


@dataclass(frozen=True)
class ModelConfig:
    config: str | None = key(None, "A built-in name, a `config.json`, its folder, or a hub id.", path=_READ_OR_NAME)
    init_from: str | None = key(
        None,
        "A model's or an adapter's folder or hub id, a run or a checkpoint, for the weights and their config.",
        path=_READ_OR_NAME,
    )
    overrides: dict[str, Any] = field(
        default_factory=dict, metadata={"doc": "Changes to the model's config, under Hugging Face's names."}
    )
    scaled_init: bool = key(False, "Start `o_proj` and `down_proj` smaller by sqrt(2 x layers), as Megatron does.")


@dataclass(frozen=True)
class DataConfig:
    path: tuple[str, ...] = key(
        (),
        "One source or a list: a `.bin`/`.idx` prefix, a folder of them, an Arrow data set or an MDS folder.",
        data_identity=True,
        used_by_eval=True,
        path=_READ,
        in_stages=True,
    )
    weights: tuple[float, ...] = key(
        (),
        "Each source's share of the samples. Default: by size.",
        above=0,
        data_identity=True,
        used_by_eval=True,
        in_stages=True,
    )
    tokenizer: str | None = key(
        None,
        "The data's tokenizer, for the export. Default: the one stored with the data.",
        used_by_eval=True,
        path=_READ_OR_NAME,
    )
    seq_len: int = key(
        2048,
        "Tokens in a sample.",
        at_least=1,
        at_most=2**24,
        shapes_graphs=True,
        data_identity=True,
        used_by_eval=True,
        in_stages=True,
    )
    val_path: tuple[str, ...] = key((), "Held-out sources.", used_by_eval=True, path=_READ, in_stages=True)
    cache: str = key(
        "",
        "Where a node keeps S3 and MDS sources, and models from the hub. Default: `data-cache` beside `run.dir`.",
        used_by_eval=True,
        path=_WRITTEN_LOCALLY,
    )
    val_fraction: float = key(
        0.0,
        "Holds out this much of the end of each source instead.",
        at_least=0,
        below=1,
        data_identity=True,
        used_by_eval=True,
    )
    document_mask: bool = key(
        False,
        "A token attends only within its document. auto: on where a stage trains on examples.",
        by_job=True,
        shapes_graphs=True,
        used_by_eval=True,
        in_stages=True,
    )
    names: tuple[str, ...] = key(
        (), "A name for each source, in metrics and reports. Default: its path.", used_by_eval=True, in_stages=True
    )
    val_names: tuple[str, ...] = key((), "Likewise for each source in `val_path`.", used_by_eval=True, in_stages=True)
    long_examples: Literal["cut", "skip"] = key(
        "cut", "What happens to an example that is longer than a sample.", data_identity=True, used_by_eval=True
    )


@dataclass(frozen=True)
class TrainConfig:
    max_steps: int = key(
        1000, "Length of the run, and of its schedule. auto: as suits the job.", at_least=0, by_job=True
    )
    stop_after_steps: int | None = key(
        None, "Save and exit after this many steps of this command, restarts included.", at_least=1
    )
    global_batch_size: int = key(8, "Samples in a step, over all ranks.", at_least=1, at_most=2**24, in_stages=True)
    micro_batch_size: int = key(
        1, "Samples in one forward pass.", at_least=1, shapes_graphs=True, used_by_eval=True, in_stages=True
    )
    precision: Literal["auto", "fp32", "bf16"] = key(
        "auto",
        "bf16 keeps master weights and gradient sums in fp32. auto: fp32 on a CPU, else bf16.",
        shapes_graphs=True,
    )
    recompute: Literal["none", "selective", "full"] = key(
        "none",
        "What the backward pass computes again: selective is the MLP, full is attention too.",
        shapes_graphs=True,
        in_stages=True,
    )
    compile: bool = key(False, "`torch.compile` each block and the loss. The neuron backend always compiles.")
    subgraphs: bool = key(
        True,
        "Neuron backend: trace the norms, RoPE and activations once, and call them. false traces each use.",
        shapes_graphs=True,
    )
    max_skipped_in_a_row: int = key(10, "Fail after this many non-finite steps in a row.", at_least=1)
    on_spike: Literal["warn", "rollback", "stop"] = key("warn", "What follows a sustained rise of the loss.")
    epochs: float | None = key(None, "Passes over the data. It takes the place of `max_steps`.", above=0, at_most=2**20)
    profile_steps: tuple[int, ...] = key(
        (), "The steps to record with the profiler, in `RUN_DIR/profiles`.", at_least=1
    )
    callbacks: tuple[dict[str, Any], ...] = key(
        (), "[Lightning callbacks](python.md#callbacks). Each is an import path, or a `class_path` with `init_args`."
    )


@dataclass(frozen=True)
class OptimConfig:
    lr: float = key(
        3e-4, "Peak learning rate of AdamW. auto: as suits the job.", at_least=0, in_stages=True, by_job=True
    )
    min_lr: float | None = key(
        None, "Learning rate of the last step. Default: a tenth of `lr`.", at_least=0, in_stages=True
    )
    warmup_steps: int = key(
        0, "Steps of linear warm-up. auto: as suits the job.", at_least=0, in_stages=True, by_job=True
    )
    schedule: Literal["cosine", "linear", "constant", "wsd"] = key(
        "cosine", "What follows the warm-up.", in_stages=True
    )
    decay_fraction: float = key(
        0.1, "The last part of a wsd run, over which the rate falls.", above=0, below=1, in_stages=True
    )
    betas: tuple[float, float] = key((0.9, 0.95), "AdamW's two decay rates.", at_least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = key(
        0.1, "Applies to all weights but the norms'. auto: as suits the job.", at_least=0, by_job=True
    )
    clip_norm: float | None = key(1.0, "Largest global gradient norm. 0 or null: no clipping.", at_least=0)


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(
        0,
        "Train adapters of this rank, and freeze `model.init_from`. 0: off.",
        at_least=0,
        at_most=2**12,
        shapes_graphs=True,
    )
    alpha: float | None = key(
        None, "An adapter's output is scaled by `alpha` / `rank`. Default: 2 x `rank`.", above=0, shapes_graphs=True
    )
    targets: tuple[str, ...] = key(
        LORA_TARGETS, "The layers of each block that get an adapter, under Hugging Face's names.", shapes_graphs=True
    )


@dataclass(frozen=True)
class ParallelConfig:
    device: Literal["auto", "neuron", "cuda", "cpu", "hpu"] = key(
        "auto", "auto: Trainium, else a GPU or Gaudi (hpu), else the CPU.", shapes_graphs=True, same_on_nodes=False
    )
    instance_type: str | None = key(
        None,
        "The EC2 type that `plan` and `render` assume. Training uses its kind of device, and counts the real ones.",
        same_on_nodes=False,
    )
    nodes: int | None = key(
        None,
        "Number of hosts. Default: what the platform says, or 1.",
        at_least=1,
        at_most=2**16,
        shapes_graphs=True,
        same_on_nodes=False,
    )
    procs_per_node: int | None = key(
        None,
        "Default: every NeuronCore or GPU, or 1 on a CPU.",
        at_least=1,
        at_most=2**10,
        shapes_graphs=True,
        same_on_nodes=False,
    )
    tp: int = key(
        1,
        "Tensor-parallel size. dp is the ranks over `tp` x `pp` x `cp`.",
        at_least=1,
        at_most=2**10,
        shapes_graphs=True,
    )
    join_timeout_s: float = key(900.0, "How long nodes wait for each other at a start.", above=0, same_on_nodes=False)
    replace_timeout_s: float | None = key(
        None,
        "How long they wait for a lost node's replacement. Default: 4 x `join_timeout_s`.",
        above=0,
        same_on_nodes=False,
    )
    backend: Literal["auto", "neuron", "native"] = key(
        "auto",
        "neuron is torch-xla with NxD, and native is FSDP2. auto: on Trainium, the one that is installed.",
        same_on_nodes=False,
    )
    replicas: int = key(
        1,
        "Native backend: copies of the sharded model. They sum their gradients once a step.",
        at_least=1,
        at_most=2**16,
    )
    pp: int = key(
        1, "Pipeline-parallel size: ranks that share out the layers.", at_least=1, at_most=2**10, shapes_graphs=True
    )
    virtual_stages: int = key(
        1,
        "Stages on each pipeline rank. More interleave them, for a smaller bubble and more traffic.",
        at_least=1,
        at_most=2**10,
        shapes_graphs=True,
    )
    cp: int = key(
        1,
        "Native backend: context-parallel size, the ranks that share one sample's sequence.",
        at_least=1,
        at_most=2**10,
        shapes_graphs=True,
    )
    keep_gathered: bool = key(
        False,
        "Spend memory to send less: keep NxD's gathered inputs, or FSDP's weights and gradients through a step.",
        shapes_graphs=True,
    )
    tp_sums: Literal["fp32", "bf16"] = key(
        "fp32", "Neuron backend: the type in which the `tp` ranks add up bf16 activations.", shapes_graphs=True
    )
    host_collectives: bool = key(
        False,
        "TorchNeuron: the host drives FSDP's collectives, so that they overlap the computation. Kernels may be slower.",
        shapes_graphs=True,
    )


@dataclass(frozen=True)
class CheckpointConfig:
    dir: str = key("", "A folder that all nodes share, or `s3://`. Default: `RUN_DIR/checkpoints`.", path=_WRITTEN)
    every_steps: int | None = key(1000, "Save at multiples of this step. 0 or null: never.", at_least=0, in_stages=True)
    every_minutes: float | None = key(30.0, "Save when the last save is this old. 0 or null: never.", at_least=0)
    keep: int | None = key(3, "How many of the newest to keep. null: all.", at_least=1)
    keep_every_steps: int | None = key(
        None, "Also save at multiples of this step, and keep those.", at_least=1, in_stages=True
    )
    resume: str = key(
        "auto", "auto, never, or another run's checkpoint to branch from.", path=PathUse(words=("auto", "never"))
    )
    grace_s: float | None = key(
        None,
        "Time between the platform's stop signal and its kill. A stop tries to save for this long.",
        above=0,
        same_on_nodes=False,
    )


@dataclass(frozen=True)
class PrecompileConfig:
    cache: str = key(
        "",
        "Compile cache: a folder, or `s3://` on the neuron backend. Default: `compile-cache` beside `run.dir`.",
        path=_WRITTEN,
    )
    launcher: Literal["auto", "torchrun", "ray"] = key(
        "auto", "What precompile mode launches with. auto: as `mode`.", same_on_nodes=False
    )
    before_training: bool = key(False, "Precompile and then train, in one job.", same_on_nodes=False)


@dataclass(frozen=True)
class EvalConfig:
    every_steps: int | None = key(
        500, "Evaluate at multiples of this step, and at the last step.", at_least=0, used_by_eval=True, in_stages=True
    )
    max_samples: int | None = key(
        None, "Most held-out samples in an evaluation. Default: all.", at_least=1, used_by_eval=True, in_stages=True
    )
    at_start: bool = key(False, "Also evaluate before the first step, as step 0.")


@dataclass(frozen=True)
class LogConfig:
    every_steps: int = key(1, "Log multiples of this step, and all skipped and evaluated steps.", at_least=1)
    tensorboard_dir: str | None = key(
        "auto", "A folder for TensorBoard. auto: `RUN_DIR/tensorboard`. null: none.", path=_WRITTEN_LOCALLY
    )
    mlflow_uri: str | None = key(
        None,
        "An MLflow tracking server, or the ARN of SageMaker's. Credentials go in MLflow's own variables.",
        same_on_nodes=False,
    )
    mlflow_experiment: str = key("Default", "The MLflow experiment that holds the run.", same_on_nodes=False)
    wandb_project: str | None = key(
        None, "A project in Weights & Biases, or ENTITY/PROJECT. The key goes in `WANDB_API_KEY`.", same_on_nodes=False
    )


@dataclass(frozen=True)
class Config:
    mode: Literal["auto", "precompile", "torchrun", "ray"] = key(
        "auto", "What `trainer train` starts. auto: ray in a Ray job or with `RAY_ADDRESS`, else torchrun."
    )
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    precompile: PrecompileConfig = field(default_factory=PrecompileConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)
    stages: tuple[dict[str, Any], ...] = key(
        (), "Changes during the run: a list of `after_step` and the keys that hold from then on.", same_on_nodes=False
    )
    lora: LoraConfig = field(default_factory=LoraConfig)
    # The keys that are still `auto`. Their fields hold stand-ins. This is no key itself.
    undecided: frozenset[str] = field(default_factory=lambda: KEYS_BY_JOB)

    @classmethod
    def from_flat(cls, values: dict[str, Any]) -> "Config":
        """Builds a config from typed values under dotted keys. Keys that are absent take their defaults."""
        undecided = frozenset(name for name in KEYS_BY_JOB if values.get(name, AUTO) == AUTO)
        parts: dict[str, Any] = {name: {} for name in SECTIONS}
        for name, value in values.items():
            if name not in undecided:
                section, _, leaf = name.rpartition(".")
                (parts[section] if section else parts)[leaf] = tuple(value) if isinstance(value, list) else value
        built = {name: SECTIONS[name](**part) if name in SECTIONS else part for name, part in parts.items()}
        return cls(**built, undecided=undecided)

    def flat(self) -> dict[str, Any]:
        """Returns the values under dotted keys, in the types that JSON gives back."""
        values = dict(zip(KEYS, _values_of(self), strict=True))
        for name, value in values.items():
            if isinstance(value, tuple | list | dict):  # Copied, so that a caller cannot change this config.
                values[name] = copy.deepcopy(list(value) if isinstance(value, tuple) else value)
        return values | dict.fromkeys(self.undecided, AUTO)

    @property
    def knows_its_length(self) -> bool:
        """Whether `train.max_steps` holds whatever the size of the data."""
        return not self.train.epochs and "train.max_steps" not in self.undecided

    def select(self, having: Property) -> dict[str, Any]:
        """Returns the values of the keys that declare a property. `key` explains the properties."""
        return {name: value for name, value in self.flat().items() if KEYS[name].metadata.get(having)}

    def graph_shapes(self) -> dict[str, Any]:
        """Returns the values that shape compiled graphs. A mask that is left at `auto` is off."""
        return self.select("shapes_graphs") | {"data.document_mask": self.data.document_mask}

    def updated(self, values: dict[str, Any]) -> "Config":
        return self.from_flat(self.flat() | values)


SECTIONS: dict[str, Any] = {part.name: part.type for part in fields(Config) if is_dataclass(part.type)}
KEYS: dict[str, Field] = {part.name: part for part in fields(Config) if part.metadata} | {
    f"{section}.{leaf.name}": leaf for section, kind in SECTIONS.items() for leaf in fields(kind)
}
KEYS_BY_JOB: frozenset[str] = frozenset(name for name, part in KEYS.items() if part.metadata.get("by_job"))
_values_of = operator.attrgetter(*KEYS)
PATHS: dict[str, PathUse] = {name: use for name, part in KEYS.items() if (use := part.metadata.get("path"))}
