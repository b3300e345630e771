"""Reads the keys of a Hugging Face config, in any of their spellings, into a `ModelShape`."""

from dataclasses import MISSING, fields
from typing import Any

from trainer.config.values import is_null, read_value
from trainer.errors import InputError, hint
from trainer.model import rope_scaling
from trainer.model.families import FAMILIES
from trainer.model.family import FamilyConfig
from trainer.model.rope_scaling import ORIGINAL_LENGTH
from trainer.model.shape import HF_FIELDS, ModelShape
from trainer.model.unsupported import NEUTRAL, family_of, refuse_unread_keys

_FIELDS = {field.name: field for field in fields(ModelShape)}
# A saved config lists a value for each layer, and that list wins over the keys from which it was made. So an override
# of one of those keys drops the list.
_LISTS_BY_LAYER = {
    "no_rope_layers": {"no_rope_layer_interval"},
    "layer_types": {"use_sliding_window", "max_window_layers"},
}
# Far above any dense model. A larger number is a slip, on which even the checks would run out of memory.
_MAX_LAYERS = 1024
_MAX_SIZE = 2**24
_MAX_PARAMETERS = 2 * 10**12


def shape_from_hf(content: dict[str, Any], source: str) -> ModelShape:
    """Reads and checks the content of a config.json. `source` is what messages call it."""
    model_type = family_of(content, source)
    family = FAMILIES[model_type]
    # A key that is null does not take the family's default. For Mistral's sliding_window, say, null means none.
    content = family.defaults | rope_scaling.in_one_spelling(content)
    refuse_unread_keys(content, family, source)

    values = _read_common_keys(content, source)
    scaling = rope_scaling.read_scaling(content, values["max_position_embeddings"], source)
    options = family.read(FamilyConfig(content, source, range(values["num_hidden_layers"])))
    shape = ModelShape(**values, rope_scaling=scaling, model_type=model_type, options=options)
    _check_sizes(shape, source)
    return shape


def overridden_shape(content: dict[str, Any], overrides: dict[str, Any], source: str) -> ModelShape:
    """Reads a config with `model.overrides` applied. Those may set a part of `rope_scaling`, and keep the rest."""
    _require_known_keys(overrides, family_of(content | overrides, source))
    content = rope_scaling.in_one_spelling(content)
    overrides = rope_scaling.in_one_spelling(overrides)
    if overrides.get("rope_scaling"):
        overrides["rope_scaling"] = rope_scaling.overridden(content.get("rope_scaling"), overrides["rope_scaling"])
    changed = content | overrides
    if "max_position_embeddings" in overrides:
        _require_original_length(changed.get("rope_scaling") or {})
    for listing, rules in _LISTS_BY_LAYER.items():
        if listing not in overrides and overrides.keys() & rules:
            changed[listing] = None
    shape = shape_from_hf(changed, source)
    _require_window_that_was_asked_for(overrides, shape)
    return shape


def shape_of_weights(content: dict[str, Any], source: str) -> ModelShape:
    """Reads only the keys that decide which weights a model has, and so none that `model.overrides` might mend."""
    sizes = [name for name in HF_FIELDS if _FIELDS[name].default is MISSING]
    wanted = ["model_type", "tie_word_embeddings", "attention_bias", "mlp_bias", *sizes]
    return shape_from_hf({name: content[name] for name in wanted if name in content}, source)


def _require_known_keys(overrides: dict[str, Any], model_type: str) -> None:
    """Refuses an override that would do nothing. A key that only other families have may be removed, with null."""
    own_keys = FAMILIES[model_type].defaults
    known = ["model_type", *HF_FIELDS, "rope_parameters", *own_keys, *NEUTRAL]
    foreign_keys = {key for family in FAMILIES.values() for key in family.defaults} - {*own_keys, *HF_FIELDS}
    for name, value in overrides.items():
        if name in foreign_keys and not is_null(value):
            settable = ", ".join(key for key in own_keys if key not in HF_FIELDS)
            raise InputError(f"model.overrides.{name} is no key of a {model_type} model. Its own keys are {settable}.")
        if name not in known and name not in foreign_keys:
            raise InputError(f"Unknown key model.overrides.{name} (set to {value!r}).{hint(name, known)}")


def _require_original_length(block: dict[str, Any]) -> None:
    """Without that key, YaRN would take the new max_position_embeddings for the length that it stretches from."""
    if block.get("rope_type") == "yarn" and ORIGINAL_LENGTH not in block:
        raise InputError(
            f"model.overrides changes max_position_embeddings, so YaRN needs rope_scaling.{ORIGINAL_LENGTH}. "
            "Set that to the length on which the model was trained."
        )


def _require_window_that_was_asked_for(overrides: dict[str, Any], shape: ModelShape) -> None:
    """In most families, a window takes several keys. One of them alone would change nothing."""
    gives_size = not is_null(overrides.get("sliding_window"))
    switch = read_value("model.overrides.use_sliding_window", overrides.get("use_sliding_window"), bool | None)
    asks_for_window = gives_size if switch is None else switch
    if asks_for_window and not shape.options.sliding_window:
        raise InputError(
            "model.overrides asks for a sliding window, but no layer gets one. Set both use_sliding_window=true and "
            "sliding_window there. For Qwen, also set max_window_layers to the first layer that is to have it."
        )


def _read_common_keys(content: dict[str, Any], source: str) -> dict[str, Any]:
    """Reads the keys that all families have, other than `rope_scaling`."""
    content = {name: value for name, value in content.items() if value is not None}
    if not str(content.get("pad_token_id")).isdecimal():  # The first conversions of Llama have -1 for none.
        content.pop("pad_token_id", None)
    heads = _read_field("num_attention_heads", content, source)
    hidden = _read_field("hidden_size", content, source)
    if "head_dim" not in content and hidden % heads:
        raise InputError(f"hidden_size in {source} is {hidden}, not a multiple of num_attention_heads ({heads}).")
    content = {"num_key_value_heads": heads, "head_dim": hidden // heads} | content
    return {name: _read_field(name, content, source) for name in HF_FIELDS if name != "rope_scaling"}


def _read_field(name: str, content: dict[str, Any], source: str) -> Any:
    """Reads one field of `ModelShape` from a config, and checks its type and its bounds."""
    field = _FIELDS[name]
    if name not in content:
        if field.default is MISSING:
            raise InputError(f"{source} has no {name}. Is it the config.json of a language model?")
        return field.default
    bounds = {"at_least": 0} if name.endswith("token_id") else {"above": 0}
    if field.default is MISSING:
        bounds["at_most"] = _MAX_LAYERS if name == "num_hidden_layers" else _MAX_SIZE
    return read_value(f"{name} in {source}", content[name], field.type, bounds)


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
