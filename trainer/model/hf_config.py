"""Finds the Hugging Face config of a model or an adapter, and gives the model's shape."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.config.catalog import BUILT_IN, built_in_like
from trainer.config.schema import ModelConfig
from trainer.errors import InputError, hint
from trainer.model import peft_config, peft_files, published
from trainer.model.config_keys import overridden_shape, shape_of_weights
from trainer.model.shape import ModelShape
from trainer.storage import hub
from trainer.storage.paths import expand_home
from trainer.storage.textfile import read_json_object
from trainer.util import console


def resolve_shape(model: ModelConfig, hub_cache: Path | None = None, saved: dict[str, Any] | None = None) -> ModelShape:
    """Reads the model's shape. The weights of `init_from` bring their own config, which wins over `model.config`.

    Where they are a run's, pass that config as `saved`. `trainer.checkpoint.locate.saved_model` gives it.
    """
    key, name = _key_and_name(model)
    built_in = BUILT_IN.get(name) if key == "model.config" else None
    content = saved or built_in or read_config(key, name, hub_cache)
    source = f"{name} with model.overrides" if model.overrides else name
    shape = overridden_shape(content, model.overrides, source)
    has_llama_3s_rope = shape.model_type == "llama" and shape.rope_theta == 500000 and shape.rope_scaling is None
    if has_llama_3s_rope and shape.max_position_embeddings > 8192:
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
    return peft_files.read_adapter(folder, shape_of_weights(base_config, base_name))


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
