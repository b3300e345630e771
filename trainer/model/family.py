"""What a family of models has to supply, and the helpers with which it reads its config.

All families give their weights the names that Llama's have in transformers, so the options decide the weights too.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from trainer.config.values import read_value
from trainer.errors import InputError
from trainer.model.options import Options

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"


@dataclass(frozen=True)
class FamilyConfig:
    """The content of a config.json, with the family's defaults filled in. Its errors name the key and the file."""

    content: dict[str, Any]
    source: str  # What messages call the config.
    layers: range

    def value(self, key: str, kind: Any, **bounds: float) -> Any:
        """Reads a key as a `kind`, such as `float` or `int | None`, within bounds such as `above=0`."""
        return read_value(f"{key} in {self.source}", self.content[key], kind, bounds)

    def is_on(self, key: str) -> bool:
        return bool(self.value(key, bool | None))

    def by_layer(self, key: str, kind: Any) -> tuple[Any, ...] | None:
        """Reads a list with an entry for each layer. It may be longer, since model.overrides can cut layers off."""
        entries = self.value(key, tuple[kind, ...] | None)
        if entries is None:
            return None
        if len(entries) < len(self.layers):
            raise InputError(
                f"{key} in {self.source} has {len(entries)} entries, but the model has {len(self.layers)} layers. "
                f"Give one for each layer, or set model.overrides.{key}=null for the family's usual pattern."
            )
        return entries[: len(self.layers)]

    def layers_with_window(self, window: int | None, usual: Iterable[int]) -> tuple[int, ...]:
        """Returns the layers to which `layer_types` gives the window. Without that key, the `usual` ones have it."""
        layer_types = self.by_layer("layer_types", str)
        if layer_types is None:
            return tuple(usual) if window else ()
        layers = tuple(layer for layer in self.layers if layer_types[layer] == SLIDING_ATTENTION)
        if layers and not window:
            raise InputError(
                f"layer_types in {self.source} has {SLIDING_ATTENTION}, but no window is turned on. "
                "To train with none, set model.overrides.layer_types=null."
            )
        return layers

    def switched_window(self, usual: Iterable[int]) -> Options:
        """Reads a window that `use_sliding_window` turns on. Published configs have a size even where it is off."""
        window = None
        if self.is_on("use_sliding_window"):
            window = self.value("sliding_window", int | None, above=0)
        layers = self.layers_with_window(window, usual)
        return Options(sliding_window=window if layers else None, layers_with_window=layers)


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one `model_type` maps onto the model's options."""

    architecture: str  # The class in transformers, such as Qwen3ForCausalLM.
    # The family's own keys, with the values that transformers takes where a config leaves them out. It also lists
    # each key of all families whose default differs from Llama's.
    defaults: dict[str, Any]
    read: Callable[[FamilyConfig], Options]
    write: Callable[[Options, range], dict[str, Any]]  # Gets the layers too, and returns keys that `read` reads back.


def layer_types(options: Options, layers: range) -> list[str]:
    """Returns the value of `layer_types` that gives the window to the same layers."""
    return [SLIDING_ATTENTION if layer in options.layers_with_window else FULL_ATTENTION for layer in layers]
