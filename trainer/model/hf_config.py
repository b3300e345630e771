"""Reads a Hugging Face config in any of its spellings, and refuses what this Llama does not implement."""

from collections.abc import Callable
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from trainer.config.catalog import BUILT_IN, built_in_like
from trainer.config.schema import ModelConfig
from trainer.config.values import read_mapping, read_value
from trainer.errors import InputError, hint
from trainer.model import peft_config, peft_files, published
from trainer.model.shape import HF_FIELDS, ModelShape, RopeScaling
from trainer.storage import hub
from trainer.storage.paths import expand_home
from trainer.storage.textfile import read_json_object
from trainer.util import console

# Settings that would change the mathematics, with the one value of each that is implemented.
_FIXED: dict[str, Any] = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
    "quantization_config": None,
}
_OVERRIDABLE = [*HF_FIELDS, "rope_parameters", *_FIXED]
_SIZES = [each.name for each in fields(ModelShape) if each.default is MISSING]
# Far above any Llama. A larger number is a slip, on which even the checks would run out of memory.
_MAX_LAYERS = 1024
_MAX_SIZE = 2**24
_MAX_PARAMETERS = 2 * 10**12


def resolve_shape(model: ModelConfig, hub_cache: Path | None = None, saved: dict[str, Any] | None = None) -> ModelShape:
    """Reads the model's shape. The weights of `init_from` bring their own config, which wins over `model.config`.

    Where they are a run's, pass that config as `saved`. `trainer.checkpoint.locate.saved_model` gives it.
    """
    key, name = _key_and_name(model)
    built_in = BUILT_IN.get(name) if key == "model.config" else None
    content = saved or built_in or read_config(key, name, hub_cache)
    for override, value in model.overrides.items():
        if override not in _OVERRIDABLE:
            raise InputError(
                f"Unknown key model.overrides.{override} (set to {value!r}).{hint(override, _OVERRIDABLE)}"
            )
    source = f"{name} with model.overrides" if model.overrides else name
    shape = overridden_shape(content, model.overrides, source)
    if shape.rope_theta == 500000 and shape.max_position_embeddings > 8192 and shape.rope_scaling is None:
        console.warn(
            f"{source} has Llama 3.1's context length but no rope_scaling, so it is not Llama 3.1. "
            "The built-in model.config=llama3.1-8b has the right RoPE."
        )
    return shape


def _key_and_name(model: ModelConfig) -> tuple[str, str]:
    """Returns the key that says where the model's config is, and its value."""
    if model.init_from:
        return "model.init_from", model.init_from
    return "model.config", str(model.config)


def overridden_shape(content: dict[str, Any], overrides: dict[str, Any], source: str) -> ModelShape:
    """Reads a config with `model.overrides` applied. Those may set a part of `rope_scaling`, and keep the rest."""
    content = _one_rope_spelling(content)
    overrides = _one_rope_spelling(overrides)
    if overrides.get("rope_scaling"):
        own_scaling = content.get("rope_scaling") or {}
        overrides["rope_scaling"] = own_scaling | overrides["rope_scaling"]
    return shape_from_hf(content | overrides, source)


def resolve_shape_offline(model: ModelConfig, hub_cache: Path | None = None) -> ModelShape | None:
    """Reads the shape with no network, for a job that runs elsewhere. Returns None if its files are not here."""
    key, name = _key_and_name(model)
    if name in BUILT_IN and not model.init_from:
        return resolve_shape(model)
    content = _config_at_hand(key, name, hub_cache)
    if content:
        return resolve_shape(model, saved=content)

    known = built_in_like(name) if hub.is_hub_id(name) else None
    if known:
        if model.init_from and model.config not in (None, known, name):
            console.warn(f"model.config ({model.config}) is ignored, because {name} brings its own.")
        return resolve_shape(replace(model, config=known, init_from=None))
    if model.init_from and model.config:
        console.warn(f"model.init_from ({model.init_from}) is not on this machine, so {model.config} gives its shape.")
        return resolve_shape_offline(replace(model, init_from=None), hub_cache)
    if model.init_from or "/" in name:
        return None
    return resolve_shape(model)  # It explains that there is no such built-in model.


def read_config(key: str, name: str, hub_cache: Path | None = None, base: str | None = None) -> dict[str, Any]:
    """Returns a model's config.json. For an adapter it is that of its base, or of `base`, as the adapter changes it."""
    try:
        path = hub.locate_any(key, name, published.CONFIG_FILES, hub_cache)
    except InputError as error:
        if key == "model.config" and "/" not in name:
            raise InputError(f"{error} Nor is it built in.{hint(name, BUILT_IN)}") from error
        raise
    if hub.is_hub_id(name) and peft_files.holds_adapter(path):  # Its tensors may change the vocabulary.
        path = hub.locate_any(key, name, [peft_files.WEIGHTS_FILE, peft_config.CONFIG_FILE], hub_cache)

    def read_base(base_name: str) -> dict[str, Any]:
        folder = hub.locate_any(published.base_key(name), base_name, published.CONFIG_FILES, hub_cache)
        published.require_plain_model(name, base_name, folder)
        return read_json_object(folder / "config.json")

    content = _config_in(key, name, path, read_base, base)
    assert content is not None
    return content


def adapter_on(folder: Path, base_config: dict[str, Any], base_name: str) -> peft_files.PeftAdapter:
    """Reads an adapter for the model with this config.json. Settings that `model.overrides` may mend are left out."""
    sizes = {name: base_config.get(name) for name in ("model_type", "tie_word_embeddings", *_SIZES)}
    return peft_files.read_adapter(folder, shape_from_hf(sizes, base_name))


def shape_from_hf(content: dict[str, Any], source: str) -> ModelShape:
    """Reads and checks the content of a config.json. `source` is what messages call it."""
    content = {name: value for name, value in _one_rope_spelling(content).items() if value is not None}
    _refuse_what_is_not_implemented(content, source)

    if not str(content.get("pad_token_id")).isdecimal():  # The first conversions of Llama have -1 for none.
        content.pop("pad_token_id", None)
    content["rope_scaling"] = _read_rope_scaling(content.get("rope_scaling"), source)
    heads = _read_field(ModelShape, "num_attention_heads", content, source)
    hidden = _read_field(ModelShape, "hidden_size", content, source)
    if "head_dim" not in content and hidden % heads:
        raise InputError(f"hidden_size in {source} is {hidden}, not a multiple of num_attention_heads ({heads}).")
    content = {"num_key_value_heads": heads, "head_dim": hidden // heads} | content
    values = {name: _read_field(ModelShape, name, content, source) for name in HF_FIELDS if name != "rope_scaling"}
    shape = ModelShape(**values, rope_scaling=content["rope_scaling"])
    _check_sizes(shape, source)
    return shape


def _refuse_what_is_not_implemented(content: dict[str, Any], source: str) -> None:
    for name, implemented in _FIXED.items():
        if name not in content:
            continue
        refusal = f"{name} in {source} is {content[name]!r}, which is not implemented."
        if implemented is None:
            raise InputError(f"{refusal} Remove it.")
        if read_value(f"{name} in {source}", content[name], type(implemented)) != implemented:
            raise InputError(f"{refusal} The trainer supports only {implemented!r}.")


def _check_sizes(shape: ModelShape, source: str) -> None:
    heads = shape.num_attention_heads
    if heads % shape.num_key_value_heads:
        raise InputError(
            f"num_key_value_heads in {source} is {shape.num_key_value_heads}, "
            f"which does not divide num_attention_heads ({heads})."
        )
    if shape.head_dim % 2:
        raise InputError(f"head_dim in {source} is {shape.head_dim}, but RoPE needs an even number.")
    if shape.parameter_count > _MAX_PARAMETERS:
        raise InputError(f"{source} has {shape.parameter_count:,} parameters, and the limit is {_MAX_PARAMETERS:,}.")


def _config_at_hand(key: str, name: str, hub_cache: Path | None) -> dict[str, Any] | None:
    """Like `read_config`, but from this machine's folders and caches alone."""

    def find(each: str, files: list[str]) -> Path | None:
        if hub.is_hub_id(each):
            return hub.find_cached(each, files, hub_cache)
        return expand_home(each) if expand_home(each).exists() else None

    def read_base(base_name: str) -> dict[str, Any] | None:
        folder = find(base_name, published.CONFIG_FILES)
        if not folder:
            return BUILT_IN.get(built_in_like(base_name) or "")
        published.require_plain_model(name, base_name, folder)
        return read_json_object(folder / "config.json")

    path = find(name, ["config.json", peft_files.WEIGHTS_FILE])
    return _config_in(key, name, path, read_base) if path else None


def _config_in(
    key: str, name: str, path: Path, read_base: Callable[[str], dict[str, Any] | None], base: str | None = None
) -> dict[str, Any] | None:
    """Reads the config at the `path` of `name`. Returns None for an adapter whose base `read_base` cannot find."""
    if not path.is_dir():
        if key == "model.init_from":
            raise InputError(f"{key} is the file {name}. Give the folder that holds config.json and the weights.")
        return read_json_object(path)
    only_wants_config = key == "model.config" and (path / "config.json").exists()
    if only_wants_config or not peft_files.holds_adapter(path):
        return read_json_object(path / "config.json")

    content: dict[str, Any] | None
    if peft_files.brings_its_base(name, path) and not base:
        base = name
        content = read_json_object(path / "config.json")
    else:
        base = base or peft_config.base_name(path)
        content = read_base(base)
    if content is None:
        return None
    adapter = adapter_on(path, content, base)
    untied = {"tie_word_embeddings": False} if adapter.unties else {}
    return content | {"vocab_size": adapter.vocab_size} | untied


def _one_rope_spelling(content: dict[str, Any]) -> dict[str, Any]:
    """Rewrites the RoPE settings as `rope_scaling` and `rope_theta`.

    transformers 5 calls the block `rope_parameters` and keeps theta in it. Early versions called its kind `type`.
    """
    content = dict(content)
    if "rope_parameters" in content or "rope_scaling" in content:
        newer = content.pop("rope_parameters", None)
        rope = dict(read_mapping("rope_scaling", content.get("rope_scaling") or newer))
        for name in ("rope_theta", "partial_rotary_factor"):
            if name in rope:
                content[name] = rope.pop(name)
        if "type" in rope:
            rope.setdefault("rope_type", rope.pop("type"))
        content["rope_scaling"] = rope or None
    return content


def _read_rope_scaling(rope: dict[str, Any] | None, source: str) -> RopeScaling | None:
    if rope is None or rope.get("rope_type") == "default":
        return None
    if rope.get("rope_type") != "llama3":
        raise InputError(
            f"rope_type in {source} is {rope.get('rope_type')!r}. Only default and llama3 are implemented."
        )
    names = [field.name for field in fields(RopeScaling)]
    place = f"the rope_scaling of {source}"
    for name in rope:
        if name != "rope_type" and name not in names:
            raise InputError(f"Unknown key {name} in {place}.{hint(name, names)}")
    values = {name: _read_field(RopeScaling, name, rope, place) for name in names}
    scaling = RopeScaling(**values)
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        raise InputError(f"high_freq_factor in {source} is {scaling.high_freq_factor}, not above low_freq_factor.")
    return scaling


def _read_field(owner: Any, name: str, content: dict[str, Any], source: str) -> Any:
    """Reads one field of the dataclass `owner` from a config, and checks its type and its bounds."""
    field = owner.__dataclass_fields__[name]
    if name not in content:
        if field.default is MISSING:
            raise InputError(f"{source} has no {name}. Is it the config.json of a Llama?")
        return field.default
    bounds = {"at_least": 0} if name.endswith("token_id") else {"above": 0}
    if field.default is MISSING and owner is ModelShape:
        bounds["at_most"] = _MAX_LAYERS if name == "num_hidden_layers" else _MAX_SIZE
    return read_value(f"{name} in {source}", content[name], field.type, bounds)
