"""The command lines of AWS's samples: neuron-lightning-ray's main.py, and data-on-eks's run_llama3.1_8b.sh."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.config.values import read_value
from trainer.errors import InputError


@dataclass(frozen=True)
class Flag:
    """A sample's flag.

    It sets a `key`, or gets a note of what runs `instead`, or is `refused` unless at its default.
    """

    key: str | None = None
    default: str | None = None
    values: Mapping[str, str] | None = None  # Where the key's values differ from the flag's. "" stands for any other.
    instead: str | None = None
    refused: str | None = None
    switch: bool = False


_NONE_IF_NEGATIVE = {"-1": "null"}
_ALWAYS_FP32 = "master weights, gradient sums and Adam's moments are always fp32"
_OWN_CHECKPOINTS = "checkpoints are always saved, in the trainer's format, and the same command resumes from the newest"
_NOT_READ = "the samples' checkpoints are not read. Convert one to a Hugging Face folder, for model.init_from"

MAIN_PY = {
    "--model_path": Flag("model.config"),
    "--data_dir": Flag("data.path"),
    "--pretrained_weight": Flag("model.init_from"),
    "--checkpoint_dir": Flag("checkpoint.dir"),
    "--tb_dir": Flag("log.tensorboard_dir"),
    "--train_batch_size": Flag("train.micro_batch_size", "8"),
    "--grad_accum_usteps": Flag("accumulation", "1"),
    "--max_steps": Flag("train.max_steps"),
    "--steps_this_run": Flag("train.stop_after_steps", values=_NONE_IF_NEGATIVE),
    "--seed": Flag("run.seed", "12349"),
    "--seq_len": Flag("data.seq_len", "4096"),
    "--logging_interval": Flag("log.every_steps"),
    "--lr": Flag("optim.lr", "4e-4"),
    "--warmup_steps": Flag("optim.warmup_steps", "2000"),
    "--min_lr": Flag("optim.min_lr", "0"),
    "--scheduler_type": Flag("optim.schedule"),
    "--weight_decay": Flag("optim.weight_decay", "0.01"),
    "--beta1": Flag("beta1", "0.9"),
    "--beta2": Flag("beta2", "0.999"),
    "--checkpoint_freq": Flag("checkpoint.every_steps"),
    "--num_kept_checkpoint": Flag("checkpoint.keep", values=_NONE_IF_NEGATIVE),
    "--tensor_parallel_size": Flag("parallel.tp", "2"),
    "--pipeline_parallel_size": Flag("parallel.pp", "1"),
    "--num_microbatches": Flag("micro_batches", "8"),
    "--num_layers": Flag("model.overrides.num_hidden_layers"),
    "--hidden_size": Flag("model.overrides.hidden_size"),
    "--use_selective_checkpoint": Flag("train.recompute", "0", {"0": "full", "": "selective"}),
    "--use_sequence_parallel": Flag(instead="sequence parallelism is on whenever tp is above 1"),
    "--use_flash_attention": Flag(instead="fused attention runs wherever the device and the length allow"),
    "--use_zero1_optimizer": Flag(instead="the optimizer's state is always sharded"),
    "--use_fp32_optimizer": Flag(instead=_ALWAYS_FP32),
    "--use_gpu_compatible_precision": Flag(instead=_ALWAYS_FP32),
    "--qkv_linear": Flag(instead="Q, K and V are always one fused layer"),
    "--kv_replicator": Flag(instead="KV replication follows from tp"),
    "--use_deferred_init": Flag(instead="each rank always makes only its own weights"),
    "--use_meta_device_init": Flag(instead="each rank always makes only its own weights"),
    "--log_rank0": Flag(instead="rank 0 always logs the mean over all ranks"),
    "--deallocate_pipeline_outputs": Flag(instead="a stage keeps its output until that micro-batch's backward pass"),
    "--trace_file_path": Flag(instead="NxD 2.28 writes no timeline either"),
    "--save_checkpoint": Flag(instead=_OWN_CHECKPOINTS, switch=True),
    "--save_load_xser": Flag(instead=_OWN_CHECKPOINTS, switch=True),
    "--resume_ckpt": Flag(refused=f"{_NOT_READ}. The trainer's own runs resume without a flag", switch=True),
    "--load_step": Flag(default="0", refused=f"{_NOT_READ}. checkpoint.resume names one of the trainer's"),
    "--load_epoch": Flag(default="0", refused=_NOT_READ),
    "--constant_steps": Flag(default="0", refused="no schedule holds the last rate for a number of steps"),
}
RUN_SH = {
    "-r": Flag("train.stop_after_steps", values=_NONE_IF_NEGATIVE),
    "-n": Flag("parallel.nodes", "2"),
    "-l": Flag("optim.lr", "1.5e-4"),
    "-w": Flag("optim.warmup_steps", "100"),
    "-t": Flag("train.max_steps", "10000"),
    "-s": Flag("data.seq_len", "2048"),
    "-p": Flag("mode", values={"0": "auto", "": "precompile"}),
    "-g": Flag("train.global_batch_size", "1024"),
    "-z": Flag("train.micro_batch_size", "1"),
    "-m": Flag("model.config", "llama3.1-8b"),  # The sample's own default folder has a config with the wrong RoPE.
    "-d": Flag("data.path", "/shared/fineweb_llama3.1_tokenized"),
    "-b": Flag("log.tensorboard_dir"),
    "-c": Flag("checkpoint.dir"),
}
FLAGS = MAIN_PY | RUN_SH
# What the samples fix in their code.
_TRN1 = {"parallel.device": "neuron", "parallel.instance_type": "trn1.32xlarge"}
_RUN_SH_FIXED = {"parallel.tp": "32", "train.recompute": "selective", "optim.schedule": "linear", "optim.min_lr": "0"}
_RUN_SH_FIXED |= {"optim.weight_decay": "0.01", "optim.betas": "0.9,0.999"}


@dataclass(frozen=True)
class Translation:
    """What a sample's command line means in config keys."""

    defaults: dict[str, Any]  # What the sample does where a flag is left out.
    given: dict[str, Any]
    accumulation: int | None  # main.py gives this, from which the global batch follows once the ranks are known.
    notices: list[str]
    betas: dict[int, str] = field(default_factory=dict)  # Those that flags name, by their place in optim.betas.
    micro_batches: int = 1  # The parts into which a pipeline cuts --train_batch_size.

    def cut(self, train_batch_size: str) -> int:
        """Returns the size of a pipeline's micro-batches."""
        size, rest = divmod(read_value("--train_batch_size", train_batch_size, int, {}), self.micro_batches)
        if rest:
            raise InputError(
                f"--train_batch_size is {train_batch_size}, which --num_microbatches {self.micro_batches} cannot cut."
            )
        return size


def split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the samples' flags with their values, and the other arguments."""
    found = {}
    rest = []
    words = iter(arguments)
    for word in words:
        name, attached, value = word.partition("=")
        if name not in FLAGS:
            rest.append(word)
        elif attached or FLAGS[name].switch:
            found[name] = value
        else:
            following = next(words, None)
            if following is None:
                raise InputError(f"{name} needs a value.")
            found[name] = following
    return found, rest


def translate(flags: Mapping[str, str]) -> Translation:
    """Turns the flags of one sample into config keys, and refuses those that cannot be honoured."""
    first = next(iter(flags))
    table = MAIN_PY if first in MAIN_PY else RUN_SH
    for name in flags:
        if name not in table:
            raise InputError(f"{first} and {name} belong to different samples. Use the flags of one.")
    notices = []
    for name, value in flags.items():
        flag = table[name]
        if flag.refused and value != flag.default:
            as_typed = f"{name} {value}".strip()
            raise InputError(f"{as_typed} cannot be honoured: {flag.refused}.")
        if flag.instead:
            notices.append(f"{name} is not needed: {flag.instead}.")

    defaults = _keys(table, {name: flag.default for name, flag in table.items() if flag.default is not None})
    given = _keys(table, flags)
    if table is RUN_SH:
        return Translation(_TRN1 | _RUN_SH_FIXED | defaults, given, accumulation=None, notices=notices)
    return _translate_main_py(defaults, given, notices)


def _translate_main_py(defaults: dict[str, Any], given: dict[str, Any], notices: list[str]) -> Translation:
    """Takes out the four values of main.py that are no config keys themselves."""

    def take(name: str) -> str:
        default = defaults.pop(name)
        return given.pop(name, default)

    given_betas = {place: given[name] for place, name in enumerate(("beta1", "beta2")) if name in given}
    betas = [take("beta1"), take("beta2")]
    accumulation = read_value("--grad_accum_usteps", take("accumulation"), int, {"at_least": 1})
    micro_batches = read_value("--num_microbatches", take("micro_batches"), int, {"at_least": 1})
    defaults["optim.betas"] = betas
    if given_betas:
        given["optim.betas"] = betas
    return Translation(_TRN1 | defaults, given, accumulation, notices, given_betas, micro_batches)


def _keys(table: Mapping[str, Flag], values: Mapping[str, str]) -> dict[str, Any]:
    """Returns the keys that flags with these values set."""
    settings = {}
    for name, value in values.items():
        key = table[name].key
        meanings = table[name].values or {}
        is_unset = value == "-1" and "-1" not in meanings  # The samples write -1 for "not set".
        if key and not is_unset:
            settings[key] = meanings.get(value, meanings.get("", value))
    return settings
