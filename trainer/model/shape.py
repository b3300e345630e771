"""A model's family, sizes and constants."""

import functools
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from trainer.config.schema import LORA_TARGETS, LoraConfig
from trainer.model.families import FAMILIES
from trainer.model.options import Options
from trainer.model.rope_scaling import Scaling, write_scaling
from trainer.model.spec import EMBEDDING, HEAD, VOCABULARY_WEIGHTS, WeightSpec, adapter_table, layer_name, weight_table

INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Lora:
    """The adapters that are trained, while the model's own weights are frozen, but for those in `whole`."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    whole: tuple[str, ...] = ()  # The weights of `lora.also_train`, by their Hugging Face names.

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes and constants, under the names that they have in a Hugging Face config."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Scaling | None = None
    tie_word_embeddings: bool = False
    max_position_embeddings: int = 2048
    initializer_range: float = 0.02
    bos_token_id: int | None = None
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = field(default=None, compare=False)
    model_type: str = "llama"
    options: Options = field(default_factory=Options)  # The family reads them from keys of its own.
    lora: Lora | None = None  # It is no part of a config.json. `with_lora` sets it.

    def with_lora(self, config: LoraConfig) -> "ModelShape":
        """Returns this shape with the config's adapters. A rank of 0 gives it none."""
        lora = None
        if config.rank:
            targets = tuple(target for target in LORA_TARGETS if target in config.targets)
            alpha = config.alpha or 2.0 * config.rank
            lora = Lora(config.rank, alpha, targets, self._weights_named(config.also_train))
        return self if lora == self.lora else replace(self, lora=lora)

    def _weights_named(self, also_train: tuple[str, ...]) -> tuple[str, ...]:
        """In a tied model, both names stand for the one weight."""
        if self.tie_word_embeddings:
            return (EMBEDDING,) if also_train else ()
        return tuple(name for name in VOCABULARY_WEIGHTS if layer_name(self.weights[name]) in also_train)

    @functools.cached_property
    def weights(self) -> dict[str, WeightSpec]:
        """The table of weights, by their Hugging Face names, in the model's order. It has no adapters."""
        return {weight.name: weight for weight in weight_table(self)}

    @functools.cached_property
    def trained(self) -> dict[str, WeightSpec]:
        """The weights that the optimizer changes, and that a checkpoint holds."""
        if self.lora is None:
            return self.weights
        whole = {name: self.weights[name] for name in self.lora.whole}
        return whole | {factor.name: factor for factor in adapter_table(self)}

    @property
    def head_name(self) -> str:
        """The weight that gives the logits."""
        return EMBEDDING if self.tie_word_embeddings else HEAD

    @property
    def trains_head(self) -> bool:
        return self.head_name in self.trained

    @property
    def trains_vocabulary(self) -> bool:
        """Whether both the embedding and the head are trained."""
        return self.trains_head and EMBEDDING in self.trained

    @functools.cached_property
    def base_by_parameter(self) -> dict[str, list[WeightSpec]]:
        """The weights that are fused in each parameter of `Llama`, without the adapters."""
        return _by_parameter(self.weights.values())

    @functools.cached_property
    def weights_by_parameter(self) -> dict[str, list[WeightSpec]]:
        """The weights that are fused in each parameter of `Llama`, with the adapters."""
        return self.base_by_parameter | _by_parameter(self.trained.values())

    def weights_in(self, parameter: str) -> list[WeightSpec]:
        """Returns the weights that are fused in a parameter of `Llama`, such as `layers.0.mlp.gate_up_proj.weight`."""
        if parameter not in self.weights_by_parameter:
            raise KeyError(f"The table of weights in trainer/model/spec.py has no row for the parameter {parameter}.")
        return self.weights_by_parameter[parameter]

    def is_trained(self, parameter: str) -> bool:
        """Whether the optimizer changes a parameter of `Llama`."""
        return self.weights_in(parameter)[0].name in self.trained

    def is_vocabulary(self, parameter: str) -> bool:
        """Whether a parameter of `Llama` is the embedding or the head."""
        return self.weights_in(parameter)[0].name in VOCABULARY_WEIGHTS

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: weight.shape for name, weight in self.weights.items()}

    @functools.cached_property
    def parameter_count(self) -> int:
        return sum(math.prod(size) for size in self.weight_shapes().values())

    @functools.cached_property
    def trained_count(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.trained.values())

    @functools.cached_property
    def adapter_count(self) -> int:
        """The parameters of LoRA's factors."""
        return sum(math.prod(weight.shape) for name, weight in self.trained.items() if name not in self.weights)

    @property
    def frozen_count(self) -> int:
        """The model's own parameters that LoRA leaves as they are."""
        return self.parameter_count + self.adapter_count - self.trained_count

    @functools.cached_property
    def block_parameters(self) -> list[str]:
        """The parameters of block 0. All blocks have the same."""
        return [parameter for parameter in self.weights_by_parameter if parameter.startswith("layers.0.")]

    def window_of(self, layer: int, seq_len: int) -> int | None:
        """Returns a layer's sliding window, or None if it has none that would hide a key at this length."""
        window = self.options.sliding_window
        if window and window < seq_len and layer in self.options.layers_with_window:
            return window
        return None

    def windows(self, seq_len: int) -> set[int | None]:
        """Returns each value that `window_of` has in some layer."""
        return {self.window_of(layer, seq_len) for layer in range(self.num_hidden_layers)}

    def flops_per_token(self, seq_len: int) -> int:
        """Counts the forward and backward pass, without recompute. A frozen weight needs two products of the three."""
        attention = 3 * self._attention_flops(seq_len)
        if self.lora:
            trained_head = self.vocab_size * self.hidden_size if self.trains_head else 0
            return 4 * self._multiplied_count + 2 * trained_head + 6 * self.adapter_count + attention
        return 6 * self._multiplied_count + attention

    def forward_flops_per_token(self, seq_len: int) -> int:
        return 2 * (self._multiplied_count + self.adapter_count) + self._attention_flops(seq_len)

    @property
    def _multiplied_count(self) -> int:
        """The parameters that a token is multiplied with. The input embedding is a look-up, and is left out."""
        lookup = 0 if self.tie_word_embeddings else self.vocab_size * self.hidden_size
        return self.parameter_count - lookup

    def _attention_flops(self, seq_len: int) -> int:
        """Counts a token's two products in the forward pass of all layers."""
        lengths = sum(self._attended_length(layer, seq_len) for layer in range(self.num_hidden_layers))
        return 4 * self.num_attention_heads * self.head_dim * lengths

    def _attended_length(self, layer: int, seq_len: int) -> int:
        """Returns the length at which a layer with no window would have as many scores for each token."""
        window = self.window_of(layer, seq_len)
        if window is None:
            return seq_len
        return 2 * window - window**2 // seq_len

    def settings(self) -> dict[str, Any]:
        """Returns all fields and options by name, to compare two shapes by."""
        values = asdict(self)
        options = values.pop("options")
        return values | options

    def to_hf(self) -> dict[str, Any]:
        """Returns a config.json in the spelling of transformers 4, which version 5 reads too."""
        family = FAMILIES[self.model_type]
        eos_token_id: int | list[int] | None = list(self.eos_token_id) or None
        if len(self.eos_token_id) == 1:
            eos_token_id = self.eos_token_id[0]
        return {
            "architectures": [family.architecture],
            "model_type": self.model_type,
            "hidden_act": "silu",
            **{name: getattr(self, name) for name in HF_FIELDS},
            "rope_scaling": write_scaling(self.rope_scaling),
            "eos_token_id": eos_token_id,
            **family.write(self.options, range(self.num_hidden_layers)),
        }


# Parts of a model's config that do not change what its weights compute.
LABEL_FIELDS = ("max_position_embeddings", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id")
# The keys that the configs of all families have.
HF_FIELDS = [each.name for each in fields(ModelShape) if each.name not in ("model_type", "options", "lora")]


def _by_parameter(weights: Iterable[WeightSpec]) -> dict[str, list[WeightSpec]]:
    fused: dict[str, list[WeightSpec]] = {}
    for weight in weights:
        fused.setdefault(weight.parameter, []).append(weight)
    return fused
