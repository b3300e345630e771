"""Reads PEFT's adapter_config.json by the rules of PEFT 0.22, and refuses what is not implemented."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.values import read_value
from trainer.errors import InputError
from trainer.model.adapter import Update
from trainer.storage import hub
from trainer.storage.textfile import read_json_object

CONFIG_FILE = "adapter_config.json"
MERGE_IT = "Merge the adapter with PEFT's merge_and_unload, and give that model."

_HONOURED = {
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying"),
}
# These do not change what a loaded adapter computes. No layer is transposed, and PEFT loads any bias that a file has.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "bias", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config", "loftq_config"),
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # Other ways, such as PiSSA, OLoRA and LoftQ, also change the base's weights.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class AdapterConfig:
    """The settings that decide what an adapter computes.

    Its methods take the name of a module in transformers, such as model.layers.0.mlp.up_proj.
    """

    path: Path
    rank: int
    alpha: float
    use_rslora: bool
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    targets: str  # This and the next two are regular expressions for a whole name.
    excluded: str
    saved: str
    layers: tuple[int, ...]  # Empty: all.
    named_in_full: tuple[str, ...]  # Targets to which `layers` does not apply.
    keeps_tie: bool

    @classmethod
    def read(cls, folder: Path) -> "AdapterConfig":
        path = folder / CONFIG_FILE
        content = read_json_object(path)
        _refuse_what_is_not_implemented(content, path)

        settings = _Settings(content, path)

        targets = settings.modules("target_modules") or r".*\.[qv]_proj"  # PEFT's default for Llama and its like.
        if targets.lower() == "all-linear":
            targets = r".*_proj"
        saved_names = settings.value("modules_to_save", tuple[str, ...], ())
        saved = "|".join(rf"(.*\.)?{name}(\..*)?" for name in saved_names)
        targets_are_listed = not isinstance(content.get("target_modules"), str)
        return cls(
            path=path,
            rank=settings.value("r", int, 8, above=0),
            alpha=settings.value("lora_alpha", float, 8.0),
            use_rslora=settings.value("use_rslora", bool, False),
            rank_pattern=settings.pattern("rank_pattern", int, above=0),
            alpha_pattern=settings.pattern("alpha_pattern", float),
            targets=targets,
            excluded=settings.modules("exclude_modules"),
            saved=settings.expression("modules_to_save", saved),
            layers=settings.value("layers_to_transform", tuple[int, ...], ()) if targets_are_listed else (),
            named_in_full=settings.value("target_modules", tuple[str, ...], ()) if targets_are_listed else (),
            keeps_tie=settings.value("ensure_weight_tying", bool, False),
        )

    def saves(self, module: str) -> bool:
        """Whether modules_to_save gives the module a whole copy of its own."""
        return bool(re.fullmatch(self.saved, module))

    def update_of(self, module: str) -> Update | None:
        """Returns the rank and scale of the module's adapter, or None if it has none."""
        if not self._is_target(module):
            return None
        rank = _first_match(self.rank_pattern, module, self.rank)
        alpha = _first_match(self.alpha_pattern, module, self.alpha)
        divisor = math.sqrt(rank) if self.use_rslora else rank
        return Update(rank, alpha / divisor)

    def _is_target(self, module: str) -> bool:
        if self.saves(module) or re.fullmatch(self.excluded, module) or not re.fullmatch(self.targets, module):
            return False
        if not self.layers or module in self.named_in_full:
            return True
        return module.startswith(tuple(f"model.layers.{index}." for index in self.layers))


@dataclass(frozen=True)
class _Settings:
    """The content of an adapter_config.json. Each method reads one key, and names it in any error."""

    content: dict[str, Any]
    path: Path

    def value(self, key: str, kind: Any, default: Any, **bounds: float) -> Any:
        found = self.content.get(key)
        if found is None:
            return default
        return read_value(f"{key} in {self.path}", found, kind, bounds)

    def expression(self, key: str, text: str) -> str:
        """Returns a regular expression that was made from a key, once it is known to compile."""
        try:
            re.compile(text)
        except re.error as error:
            raise InputError(f"{key} in {self.path} has a wrong regular expression: {error}.") from error
        return text

    def pattern(self, key: str, kind: type, **bounds: float) -> dict[str, Any]:
        """Reads numbers by the ending of a module's name. Returns them by a regular expression for the whole name."""
        numbers = {}
        for ending, number in self.value(key, dict[str, Any], {}).items():
            whole_name = self.expression(key, rf"(.*\.)?({ending})$")
            numbers[whole_name] = read_value(f"{key} in {self.path}", number, kind, bounds)
        return numbers

    def modules(self, key: str) -> str:
        """Reads a regular expression, or a list of endings, as one regular expression for a module's whole name."""
        if isinstance(self.content.get(key), str):
            return self.expression(key, self.content[key])
        endings = self.value(key, tuple[str, ...], ())
        return "|".join(rf"(.*\.)?{re.escape(ending)}" for ending in endings)


def base_name(folder: Path) -> str:
    """Returns the hub id or the folder of the model that an adapter is for."""
    path = folder / CONFIG_FILE
    content = read_json_object(path)
    name = content.get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise InputError(f"{path} names no base model. Set its base_model_name_or_path to a folder or a hub id.")
    revision = content.get("revision")
    if revision not in (None, "", "main") and hub.is_hub_id(name):
        raise InputError(
            f"revision in {path} is {revision!r}, but only a repository's main branch is fetched. "
            f"Download that revision of {name}, and set base_model_name_or_path to its folder."
        )
    return name


def _refuse_what_is_not_implemented(content: dict[str, Any], path: Path) -> None:
    """Each of PEFT's variants of LoRA is off while its key is empty. So an unknown key is refused if it is set."""
    for key in (*_CHOICES, *content):
        value = content.get(key)
        if key in _CHOICES:
            is_implemented = value in _CHOICES[key]
        else:
            is_implemented = key in _HONOURED or key in _WITHOUT_EFFECT or not value
        if not is_implemented:
            raise InputError(f"{key} in {path} is {value!r}, which is not implemented. {MERGE_IT}")


def _first_match(pattern: dict[str, Any], module: str, default: Any) -> Any:
    for expression, value in pattern.items():
        if re.match(expression, module):
            return value
    return default
