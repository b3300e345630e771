"""Every config key, with its type, default, bounds, meaning and properties. `declaration` explains the last."""

import copy
import operator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any, Literal

from trainer.config.counts import Count
from trainer.config.declaration import PathUse, Property, key
from trainer.config.moments import Moment

AUTO = "auto"
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
LORA_ALSO_TRAIN = ("embed_tokens", "lm_head")

_READ = PathUse()
_READ_OR_NAME = PathUse(or_name=True)
_WRITTEN = PathUse(written=True)
_WRITTEN_LOCALLY = PathUse(written=True, local=True)


@dataclass(frozen=True)
class RunConfig:
    dir: str = key(
        "",
        "The folder for the run's metrics, resolved config and checkpoints. The default is `runs/<config name>`.",
        used_by_eval=True,
        path=_WRITTEN_LOCALLY,
    )
    seed: int = key(
        0,
        "The random seed for the initial weights and the order of the data.",
        at_least=0,
        below=2**63,
        data_identity=True,
    )
    max_restarts: int = key(
        3,
        "How many times in a row the job restarts itself after a failure. Each new checkpoint resets the count.",
        at_least=0,
        same_on_nodes=False,
    )
    hang_timeout_s: float = key(
        600.0,
        "A rank counts as hung if it finishes no micro-batch for this many seconds.",
        above=0,
        same_on_nodes=False,
    )
    compile_timeout_s: float = key(
        7200.0,
        "The limit that replaces `run.hang_timeout_s` during slow work: starting up, compiling, loading and waiting "
        "for a save.",
        above=0,
        same_on_nodes=False,
    )
    stop_at: Moment | None = key(  # noqa: RUF009  It is a str.
        None,
        "[A deadline](budgets.md#a-deadline) with its time zone, such as `2030-01-31T11:00Z`. By then the job has "
        "saved, and has exited with status 75.",
        same_on_nodes=False,
    )


@dataclass(frozen=True)
class ModelConfig:
    config: str | None = key(
        None,
        "The model's architecture: a built-in name, a `config.json`, a folder that holds one, or a hub id.",
        path=_READ_OR_NAME,
    )
    init_from: str | None = key(
        None,
        "The trained weights to start from, which bring their own model config. Give the folder or hub id of a model "
        "or an adapter, or give a run or a checkpoint.",
        path=_READ_OR_NAME,
    )
    overrides: dict[str, Any] = field(
        default_factory=dict,
        metadata={
            "doc": "Changes to the model's config, under Hugging Face's field names, such as `{num_hidden_layers: 8}`."
        },
    )
    scaled_init: bool = key(
        False, "Divide the initial weights of `o_proj` and `down_proj` by sqrt(2 x layers), as Megatron does."
    )


@dataclass(frozen=True)
class DataConfig:
    path: tuple[str, ...] = key(
        (),
        "The training data, as one source or a list. A source is the prefix of a `.bin`/`.idx` pair, a folder of such "
        "pairs, an Arrow data set or an MDS folder.",
        data_identity=True,
        used_by_eval=True,
        path=_READ,
        in_stages=True,
    )
    weights: tuple[float, ...] = key(
        (),
        "The share of the samples that comes from each source. By default, the shares follow the sources' sizes.",
        above=0,
        data_identity=True,
        used_by_eval=True,
        in_stages=True,
    )
    tokenizer: str | None = key(
        None,
        "The tokenizer that made the data, for use in the export. The default is the tokenizer stored with the data.",
        used_by_eval=True,
        path=_READ_OR_NAME,
    )
    seq_len: int = key(
        2048,
        "The sequence length: the number of tokens in a sample.",
        at_least=1,
        at_most=2**24,
        shapes_graphs=True,
        data_identity=True,
        used_by_eval=True,
        in_stages=True,
    )
    val_path: tuple[str, ...] = key(
        (),
        "The held-out sources, which are evaluated and never trained on.",
        used_by_eval=True,
        path=_READ,
        in_stages=True,
    )
    cache: str = key(
        "",
        "The folder where a node keeps the sources that it copies or unpacks, and hub models. The default is "
        "`data-cache`, beside `run.dir`.",
        used_by_eval=True,
        path=_WRITTEN_LOCALLY,
    )
    val_fraction: float = key(
        0.0,
        "The fraction at the end of each training source to hold out for evaluation. Set this or `data.val_path`, but "
        "not both.",
        at_least=0,
        below=1,
        data_identity=True,
        used_by_eval=True,
    )
    document_mask: bool = key(
        False,
        "Let each token attend only to its own document. `auto` turns the mask on in each stage that trains on "
        "fine-tuning examples.",
        by_job=True,
        shapes_graphs=True,
        used_by_eval=True,
        in_stages=True,
    )
    names: tuple[str, ...] = key(
        (),
        "A name for each source in `data.path`, to show in metrics and reports. The default is the source's path.",
        used_by_eval=True,
        in_stages=True,
    )
    val_names: tuple[str, ...] = key(
        (),
        "A name for each source in `data.val_path`, to show in metrics and reports. The default is the source's path.",
        used_by_eval=True,
        in_stages=True,
    )
    long_examples: Literal["cut", "skip"] = key(
        "cut",
        "Whether a fine-tuning example that is too long for a sample is cut short or left out.",
        data_identity=True,
        used_by_eval=True,
    )
    fetch: Literal["auto", "copy"] = key(
        "auto",
        "How sources on S3 are read. `auto` [reads Megatron token files in place](data-on-s3.md), and copies other "
        "formats into `data.cache`. `copy` copies them all.",
        used_by_eval=True,
    )


@dataclass(frozen=True)
class TrainConfig:
    max_steps: int = key(
        1000,
        "The step at which the run and its learning-rate schedule end. The default [depends on the job](defaults.md).",
        at_least=0,
        by_job=True,
    )
    stop_after_steps: int | None = key(
        None,
        "Save and exit once this command has made this many steps. Automatic restarts do not reset the count.",
        at_least=1,
    )
    global_batch_size: int = key(
        8, "The number of samples in one optimizer step, over all ranks.", at_least=1, at_most=2**24, in_stages=True
    )
    micro_batch_size: int = key(
        1,
        "The number of samples that a rank takes in one forward pass.",
        at_least=1,
        shapes_graphs=True,
        used_by_eval=True,
        in_stages=True,
    )
    precision: Literal["auto", "fp32", "bf16"] = key(
        "auto",
        "The type that the model computes in. Master weights and gradient sums stay in fp32 even with `bf16`. `auto` "
        "chooses `fp32` on a CPU, and `bf16` elsewhere.",
        shapes_graphs=True,
    )
    recompute: Literal["none", "selective", "full"] = key(
        "none",
        "Activation checkpointing, which saves memory. With `selective` the backward pass recomputes the MLP, and "
        "with `full` it also recomputes attention.",
        shapes_graphs=True,
        in_stages=True,
    )
    compile: bool = key(
        False, "Apply `torch.compile` to each block and to the loss. The neuron backend always compiles."
    )
    subgraphs: bool = key(
        True,
        "On the neuron backend, trace the norms, RoPE and activation functions once, and reuse those traces. With "
        "`false`, the host traces every use.",
        shapes_graphs=True,
    )
    max_skipped_in_a_row: int = key(
        10,
        "A step whose loss or gradient is not finite is skipped. The run fails after this many such steps in a row.",
        at_least=1,
    )
    on_spike: Literal["warn", "rollback", "stop"] = key(
        "warn", "What the trainer does about a loss spike, which is a sustained rise of the loss."
    )
    epochs: float | None = key(
        None,
        "The run's length in passes over the data. When set, it replaces `train.max_steps`.",
        above=0,
        at_most=2**20,
    )
    profile_steps: tuple[int, ...] = key(
        (), "The steps to record with the profiler. The traces go into `RUN_DIR/profiles`.", at_least=1
    )
    only: Literal["all", "embeddings"] = key(
        "all",
        "Which weights the optimizer updates. With `embeddings`, it updates the embedding and the head, and the rest "
        "[stands still](new-language.md#warming-up-the-embeddings).",
        in_stages=True,
    )
    callbacks: tuple[dict[str, Any], ...] = key(
        (), "[Lightning callbacks](python.md#callbacks). Each is an import path, or a `class_path` with `init_args`."
    )
    max_tokens: Count | None = key(  # noqa: RUF009  It is an int.
        None,
        "The run's length [in tokens](budgets.md#a-budget-in-tokens), such as `200B`. When set, it replaces "
        "`train.max_steps`.",
        at_least=1,
    )


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw", "muon"] = key(
        "adamw",
        "The optimizer. `muon` updates the blocks' matrices [by Muon](muon.md), and all other weights by AdamW.",
        shapes_graphs=True,
    )
    lr: float = key(
        3e-4,
        "The peak learning rate. The default [depends on the job](defaults.md).",
        at_least=0,
        in_stages=True,
        by_job=True,
    )
    min_lr: float | None = key(
        None,
        "The learning rate to which the schedule has decayed at the last step. The default is a tenth of `optim.lr`.",
        at_least=0,
        in_stages=True,
    )
    warmup_steps: int = key(
        0,
        "The number of steps over which the learning rate rises linearly to its peak. The default [depends on the "
        "job](defaults.md).",
        at_least=0,
        in_stages=True,
        by_job=True,
    )
    schedule: Literal["cosine", "linear", "constant", "wsd"] = key(
        "cosine",
        "How the learning rate changes after the warm-up. `wsd` (warm-up, stable, decay) holds the peak, and then "
        "decays linearly.",
        in_stages=True,
    )
    decay_fraction: float = key(
        0.1,
        "With the `wsd` schedule, the fraction at the end of the run over which the learning rate decays.",
        above=0,
        below=1,
        in_stages=True,
    )
    betas: tuple[float, float] = key(
        (0.9, 0.95), "AdamW's decay rates for its first and second moments.", at_least=0, below=1
    )
    eps: float = key(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = key(
        0.1,
        "The decoupled weight decay, which applies to all weights except norms and biases. The default [depends on "
        "the job](defaults.md).",
        at_least=0,
        by_job=True,
    )
    clip_norm: float | None = key(
        1.0, "Gradients are clipped to this global norm. `0` or `null` turns clipping off.", at_least=0
    )


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(
        0,
        "The rank of the LoRA adapters to train. The base model in `model.init_from` is then frozen. `0` turns LoRA "
        "off.",
        at_least=0,
        at_most=2**12,
        shapes_graphs=True,
    )
    alpha: float | None = key(
        None,
        "Each adapter's output is multiplied by `lora.alpha` / `lora.rank`. The default is 2 x `lora.rank`.",
        above=0,
        shapes_graphs=True,
    )
    targets: tuple[str, ...] = key(
        LORA_TARGETS, "The layers of each block that get an adapter, under Hugging Face's names.", shapes_graphs=True
    )
    also_train: tuple[str, ...] = key(
        (),
        "Whole weights that train beside the adapters: `embed_tokens`, `lm_head`, or both. `auto` trains both where "
        "the data has [tokens that the base model never learnt](fine-tuning.md#training-the-embedding-and-the-head).",
        by_job=True,
        shapes_graphs=True,
    )


@dataclass(frozen=True)
class ParallelConfig:
    device: Literal["auto", "neuron", "cuda", "cpu", "hpu"] = key(
        "auto",
        "The kind of device to train on. `neuron` is Trainium, and `hpu` is Gaudi. `auto` prefers Trainium, then a "
        "GPU or Gaudi, and then the CPU.",
        shapes_graphs=True,
        same_on_nodes=False,
    )
    instance_type: str | None = key(
        None,
        "The EC2 instance type that `plan` and `render` assume. Training takes only the kind of device from this key, "
        "and counts the host's real devices.",
        same_on_nodes=False,
    )
    nodes: int | None = key(
        None,
        "The number of hosts. The default is the number that the platform reports, or else 1.",
        at_least=1,
        at_most=2**16,
        shapes_graphs=True,
        same_on_nodes=False,
    )
    procs_per_node: int | None = key(
        None,
        "The number of ranks on each node. The default is one for each NeuronCore or GPU, or 1 on a CPU.",
        at_least=1,
        at_most=2**10,
        shapes_graphs=True,
        same_on_nodes=False,
    )
    tp: int = key(
        1,
        "The tensor-parallel size: how many ranks split each weight. The data-parallel size is the number of ranks "
        "divided by `tp` x `pp` x `cp`.",
        at_least=1,
        at_most=2**10,
        shapes_graphs=True,
    )
    join_timeout_s: float = key(
        900.0, "How many seconds the nodes wait for each other when a job starts.", above=0, same_on_nodes=False
    )
    replace_timeout_s: float | None = key(
        None,
        "How many seconds the other nodes wait for a lost node's replacement. The default is 4 x "
        "`parallel.join_timeout_s`.",
        above=0,
        same_on_nodes=False,
    )
    backend: Literal["auto", "neuron", "native"] = key(
        "auto",
        "The software that runs the model. `neuron` is torch-xla with neuronx-distributed, and `native` is PyTorch's "
        "FSDP2. On Trainium, `auto` chooses the backend that is installed.",
        same_on_nodes=False,
    )
    replicas: int = key(
        1,
        "On the native backend, the number of whole copies of the sharded model. The copies sum their gradients once "
        "a step.",
        at_least=1,
        at_most=2**16,
    )
    pp: int = key(
        1,
        "The pipeline-parallel size: how many ranks divide the layers between them.",
        at_least=1,
        at_most=2**10,
        shapes_graphs=True,
    )
    virtual_stages: int = key(
        1,
        "The number of pipeline stages on each rank. Several are interleaved, which cuts the pipeline's idle time and "
        "adds traffic.",
        at_least=1,
        at_most=2**10,
        shapes_graphs=True,
    )
    cp: int = key(
        1,
        "On the native backend, the context-parallel size: how many ranks split the sequence of each sample.",
        at_least=1,
        at_most=2**10,
        shapes_graphs=True,
    )
    keep_gathered: bool = key(
        False,
        "Use more memory in order to communicate less. The neuron backend keeps each layer's gathered input for the "
        "backward pass. The native backend keeps whole weights and gradients throughout a step.",
        shapes_graphs=True,
    )
    tp_sums: Literal["fp32", "bf16"] = key(
        "fp32",
        "On the neuron backend, the type in which tensor-parallel ranks sum their bf16 activations. `bf16` sends less "
        "and rounds more.",
        shapes_graphs=True,
    )
    host_collectives: bool = key(
        False,
        "On TorchNeuron, let the host drive FSDP's collectives, so that they overlap with computation. This can make "
        "the kernels slower.",
        shapes_graphs=True,
    )


@dataclass(frozen=True)
class CheckpointConfig:
    dir: str = key(
        "",
        "Where checkpoints go: a folder that all nodes share, or an `s3://` address. The default is "
        "`RUN_DIR/checkpoints`.",
        path=_WRITTEN,
    )
    every_steps: int | None = key(
        1000,
        "Save a checkpoint at every step that is a multiple of this number. `0` or `null` turns these saves off.",
        at_least=0,
        in_stages=True,
    )
    every_minutes: float | None = key(
        30.0,
        "Save a checkpoint when the last save is this many minutes old. `0` or `null` turns these saves off.",
        at_least=0,
    )
    keep: int | None = key(3, "How many of the newest checkpoints to keep. `null` keeps them all.", at_least=1)
    keep_every_steps: int | None = key(
        None,
        "Also save at every step that is a multiple of this number, and never prune those checkpoints.",
        at_least=1,
        in_stages=True,
    )
    keep_best: str | None = key(
        None,
        "A [score](evaluation.md#keeping-the-best-checkpoint), such as `val_loss` or `acc_of/TASK`. The trainer saves "
        "each step that is the best so far by it, and pruning spares the best checkpoint.",
    )
    resume: str = key(
        "auto",
        "`auto` continues the run from its own checkpoints, if it has any. `never` refuses to start if the run "
        "already exists. The path of another run's checkpoint starts a branch from there.",
        path=PathUse(words=("auto", "never")),
    )
    grace_s: float | None = key(
        None,
        "The seconds between the platform's stop signal and its kill. A stopping job keeps trying to save for this "
        "long.",
        above=0,
        same_on_nodes=False,
    )


@dataclass(frozen=True)
class PrecompileConfig:
    cache: str = key(
        "",
        "The compile cache: a folder or, on the neuron backend, an `s3://` address. The default is `compile-cache`, "
        "beside `run.dir`.",
        path=_WRITTEN,
    )
    launcher: Literal["auto", "torchrun", "ray"] = key(
        "auto",
        "The launcher that `mode=precompile` uses. `auto` chooses in the same way as `mode=auto`.",
        same_on_nodes=False,
    )
    before_training: bool = key(False, "Precompile first, and then train in the same job.", same_on_nodes=False)


@dataclass(frozen=True)
class EvalConfig:
    every_steps: int | None = key(
        500,
        "Evaluate the held-out data and the tasks at every step that is a multiple of this number, and at the run's "
        "last step.",
        at_least=0,
        used_by_eval=True,
        in_stages=True,
    )
    max_samples: int | None = key(
        None,
        "The largest number of held-out samples that an evaluation reads. By default, it reads them all.",
        at_least=1,
        used_by_eval=True,
        in_stages=True,
    )
    at_start: bool = key(
        False,
        "Also evaluate before the first step, so that later scores are compared with those of the first weights. "
        "`auto` does so where the run starts from trained weights.",
        by_job=True,
    )
    tasks: tuple[str, ...] = key(
        (),
        "Files of [multiple-choice questions](evaluation.md#tasks) to score at each evaluation. A task is named by "
        "its file's stem.",
        used_by_eval=True,
        path=_READ,
    )


@dataclass(frozen=True)
class LogConfig:
    every_steps: int = key(
        1,
        "Log every step that is a multiple of this number. Skipped and evaluated steps are always logged.",
        at_least=1,
    )
    tensorboard_dir: str | None = key(
        "auto",
        "The folder for TensorBoard's files. `auto` means `RUN_DIR/tensorboard`, and `null` turns TensorBoard off.",
        path=_WRITTEN_LOCALLY,
    )
    mlflow_uri: str | None = key(
        None,
        "The address of an MLflow tracking server, or the ARN of one on SageMaker. Put credentials in MLflow's own "
        "environment variables.",
        same_on_nodes=False,
    )
    mlflow_experiment: str = key("Default", "The MLflow experiment that holds the run.", same_on_nodes=False)
    wandb_project: str | None = key(
        None,
        "The Weights & Biases project to log to, as `PROJECT` or `ENTITY/PROJECT`. Put the API key in `WANDB_API_KEY`.",
        same_on_nodes=False,
    )


@dataclass(frozen=True)
class Config:
    """All settings of a run. Code reads them by section, and files and messages name them by dotted keys."""

    mode: Literal["auto", "precompile", "torchrun", "ray"] = key(
        "auto",
        "How `trainer train` runs. `precompile` only fills the compile cache. `auto` chooses `ray` inside a Ray job "
        "or when `RAY_ADDRESS` is set, and `torchrun` otherwise.",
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
        (),
        "A list of [changes during the run](stages.md). Each entry has `after_step`, and the keys that apply after "
        "that step.",
        same_on_nodes=False,
    )
    lora: LoraConfig = field(default_factory=LoraConfig)
    # The keys that are still `auto`. Their fields hold stand-ins. This is no key itself.
    undecided: frozenset[str] = field(default_factory=lambda: KEYS_BY_JOB)

    @classmethod
    def from_flat(cls, values: dict[str, Any]) -> "Config":
        """Builds a config from typed values under dotted keys. Keys that are absent take their defaults."""
        undecided = frozenset(name for name in KEYS_BY_JOB if values.get(name, AUTO) == AUTO)
        top_level: dict[str, Any] = {}
        by_section: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
        for name, value in values.items():
            if name in undecided:
                continue
            section, _, leaf = name.rpartition(".")
            target = by_section[section] if section else top_level
            target[leaf] = tuple(value) if isinstance(value, list) else value
        sections = {section: SECTIONS[section](**leaves) for section, leaves in by_section.items()}
        return cls(**top_level, **sections, undecided=undecided)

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
        """Returns the values that shape compiled graphs. A key that is left at `auto` is off."""
        stand_ins = {"data.document_mask": self.data.document_mask, "lora.also_train": list(self.lora.also_train)}
        return self.select("shapes_graphs") | stand_ins

    def updated(self, values: dict[str, Any]) -> "Config":
        """Returns a copy in which these dotted keys have other values."""
        return self.from_flat(self.flat() | values)


SECTIONS: dict[str, Any] = {part.name: part.type for part in fields(Config) if is_dataclass(part.type)}
_TOP_LEVEL_KEYS = {part.name: part for part in fields(Config) if part.metadata}
_KEYS_IN_SECTIONS = {f"{section}.{leaf.name}": leaf for section, kind in SECTIONS.items() for leaf in fields(kind)}
KEYS: dict[str, Field] = _TOP_LEVEL_KEYS | _KEYS_IN_SECTIONS
KEYS_BY_JOB: frozenset[str] = frozenset(name for name, part in KEYS.items() if part.metadata.get("by_job"))
PATHS: dict[str, PathUse] = {name: part.metadata["path"] for name, part in KEYS.items() if part.metadata.get("path")}
_values_of = operator.attrgetter(*KEYS)
