"""What the acceptance script runs on each kind of host."""

from dataclasses import dataclass

from entrypoint.host.devices import Devices
from entrypoint.stacks import choose_backend

MICRO_BATCHES = 3  # In a step of the small run, so that a stop can fall inside one.
# Ranks and tp, from the most ranks down. AWS's recipes run the first of each chip, and the rest are one tp group.
_NEURON_LAYOUTS = {"trn1": [(32, 8), (8, 8), (2, 2), (1, 1)], "trn2": [(64, 16), (16, 16), (4, 4), (1, 1)]}
_FULL_NEURON_HOSTS = {
    ("trn1", 32): ["llama3.1-8b-trn1", "llama3.1-8b-pp-trn1", "llama3.1-8b-tp8-trn1"],
    ("trn2", 64): ["llama3.1-8b-trn2"],
}
_TORCH_NEURON_LAYOUTS = [(64, 4), (4, 4), (1, 1)]


def backend_on(host: Devices) -> str:
    return choose_backend("auto", host.kind, host.chip)


@dataclass(frozen=True)
class SmallRun:
    """A model small enough for the CPU to follow. It has grouped heads, and a length that the flash kernels take."""

    shared: list[str]
    on_device: list[str]

    @classmethod
    def on(cls, host: Devices) -> "SmallRun":
        ranks, tp = _layout(host)
        # Fewer KV heads than tp makes Trainium replicate them. On trn1, a head's copies then lie on strided ranks.
        kv_heads = max(2, tp) if backend_on(host) == "native" else 1 if tp == 2 else 2
        sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": _heads(host, tp), "num_key_value_heads": kv_heads}
        shared = [
            "--config=tiny",
            *(f"model.overrides.{name}={size}" for name, size in sizes.items()),
            # A CPU that stands in for the device is slow at long sequences, and has no kernel to reach.
            f"data.seq_len={2048 if host.count else 256}",
            "data.val_fraction=0.005",
            "train.micro_batch_size=1",
            f"train.global_batch_size={MICRO_BATCHES * ranks // tp}",
            "train.max_steps=20",
            "optim.warmup_steps=10",
            "optim.lr=1e-3",
        ]
        layout = [f"parallel.device={host.kind}", f"parallel.procs_per_node={ranks}", f"parallel.tp={tp}"]
        return cls(shared, [*shared, *layout, "train.precision=bf16", "train.compile=true"])


@dataclass(frozen=True)
class PipelineRun:
    """The small model, with a layer for each stage of an interleaved pipeline."""

    shared: list[str]
    on_device: list[str]

    @classmethod
    def on(cls, host: Devices) -> "PipelineRun | None":
        """Returns None where the host's ranks cannot be paired."""
        ranks, tp = _layout(host) if host.count else (2, 1)
        if ranks % 2:
            return None
        tp = 1 if ranks // tp % 2 else tp
        pp, small = 2 if ranks // tp % 4 else 4, SmallRun.on(host)
        sizes = [f"model.overrides.num_hidden_layers={2 * pp}", f"train.global_batch_size={2 * ranks // tp}"]
        sizes += ["train.stop_after_steps=3", "eval.every_steps=3", "eval.max_samples=4"]
        layout = [f"parallel.procs_per_node={ranks}", f"parallel.tp={tp}", f"parallel.pp={pp}"]
        return cls([*small.shared, *sizes], [*small.on_device, *sizes, *layout, f"train.compile={bool(host.count)}"])


def as_qwen(host: Devices) -> list[str]:
    """Turns the small model into one with all that the other families add, and with a head of padding."""
    _, tp = _layout(host)
    keys = {
        "model_type": "qwen3",
        "attention_bias": True,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 100,
        "max_window_layers": 1,
        "num_attention_heads": _heads(host, tp) - 1,
        "num_key_value_heads": 1,
    }
    return [f"model.overrides.{name}={value}" for name, value in keys.items()]


def _heads(host: Devices, tp: int) -> int:
    """A trn2 rank gets a head for each of its physical cores, as in the recipes."""
    return max(4, tp * host.lnc)


def default_recipes(host: Devices) -> list[str]:
    if host.kind == "neuron" and backend_on(host) == "native":
        return ["llama3.1-8b-trn2-native" if host.count == 64 else "small-trn1"]
    if host.kind == "neuron":
        return _FULL_NEURON_HOSTS.get((host.chip, host.count), ["small-trn1"])
    return ["bench" if host.kind == "cpu" else "small-gpu"]


def recipe_layout(host: Devices, recipe: str) -> list[str]:
    """Keeps the small recipe on one tp group of a size that AWS documents, whatever else the host has."""
    if host.kind == "hpu":
        return ["parallel.device=hpu"]
    ranks = min(host.count or 0, 2 if host.chip == "trn1" else 4)
    return [f"parallel.procs_per_node={ranks}", f"parallel.tp={ranks}"] if ranks and recipe == "small-trn1" else []


def _layout(host: Devices) -> tuple[int, int]:
    count = host.count or 1
    if host.kind == "neuron":
        layouts = _TORCH_NEURON_LAYOUTS if backend_on(host) == "native" else _NEURON_LAYOUTS[host.chip]
        return next(layout for layout in layouts if layout[0] <= count)
    return count, 1 if count % 2 else 2
