"""The files that transformers keeps beside a tokenizer, merged in its order of precedence and applied as it does."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from trainer.errors import InputError
from trainer.storage.textfile import read_json_object, read_text

_TEMPLATES = "additional_chat_templates"
SETTINGS_FILES = ["special_tokens_map.json", "added_tokens.json", "chat_template.jinja", f"{_TEMPLATES}/*.jinja"]
_ROLES = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"]
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")  # They say how a token is found in a text.
_FLAGS = (*_MATCHING_FLAGS, "special")
_FROM_OLD_FILE = "old"  # This key of ours marks a token from added_tokens.json, whose flags are only guesses.

Settings = dict[str, Any]


def read_settings(folder: Path) -> Settings:
    """Returns the folder's tokenizer_config.json with the other files worked in, and each named token as its text."""
    settings = _read(folder / "tokenizer_config.json")
    try:
        # transformers reads the two older files only if the config does not list the added tokens.
        if "added_tokens_decoder" not in settings:
            settings |= _read(folder / "special_tokens_map.json")
        settings = _with_tokens_as_text(settings)
        if "added_tokens_decoder" not in settings:
            settings["added_tokens_decoder"] = _read_old_added_tokens(folder, special_tokens(settings))
        added_tokens(settings)  # This fails for an entry of another form.
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"The tokenizer's settings in {folder} list a token in a form that is not known.") from error
    return settings | _read_template_files(folder)


def _with_tokens_as_text(settings: Settings) -> Settings:
    """Gives each token as its text, where a config may have an object with flags.

    Either key for further special tokens may hold a list, or a mapping of names to tokens. In the result,
    `extra_special_tokens` is the mapping and `additional_special_tokens` is the list.
    """
    further_keys = ("extra_special_tokens", "additional_special_tokens")
    result = {}
    for key, value in settings.items():
        if key not in further_keys:
            result[key] = _text(value) if key.endswith("_token") else value

    named: Settings = {}
    unnamed = []
    for key in further_keys:
        tokens = settings.get(key) or []
        if isinstance(tokens, dict) and not named:
            named = tokens
        else:
            unnamed += [_text(token) for token in tokens]
    result["extra_special_tokens"] = {name: _text(token) for name, token in named.items()}
    result["additional_special_tokens"] = unnamed
    return result


def _read_old_added_tokens(folder: Path, special: list[str]) -> Settings:
    """Returns added_tokens.json in the form of a config's `added_tokens_decoder`."""
    listed = {}
    for text, index in _read(folder / "added_tokens.json").items():
        is_special = text in special
        listed[index] = {"content": text, "special": is_special, "normalized": not is_special, _FROM_OLD_FILE: True}
    return listed


def _read_template_files(folder: Path) -> Settings:
    """Returns the `chat_template` setting that the folder's .jinja files give, if it has any."""
    files = {path.stem: path for path in sorted((folder / _TEMPLATES).glob("*.jinja"))}
    default = folder / "chat_template.jinja"
    if default.exists():
        files["default"] = default
    if not files:
        return {}
    if list(files) == ["default"]:
        return {"chat_template": read_text(files["default"])}
    return {"chat_template": [{"name": name, "template": read_text(path)} for name, path in files.items()]}


def added_tokens(settings: Settings) -> dict[int, AddedToken]:
    """Returns the tokens that the settings list, in the order of their ids."""
    listed = sorted((int(index), token) for index, token in settings.get("added_tokens_decoder", {}).items())
    tokens = {}
    for index, token in listed:
        flags = {flag: token[flag] for flag in _FLAGS if flag in token}
        tokens[index] = AddedToken(token["content"], **flags)
    return tokens


def special_tokens(settings: Settings) -> list[str]:
    """Lists the tokens that the settings name, in the order in which transformers gives the new ones an id."""
    other_roles = [key for key in settings if key.endswith("_token") and key not in _ROLES]
    tokens = [settings.get(key) for key in _ROLES + other_roles]
    tokens += settings.get("extra_special_tokens", {}).values()
    tokens += settings.get("additional_special_tokens", [])
    return [token for token in tokens if token and isinstance(token, str)]


def apply_settings(engine: Tokenizer, settings: Settings, converted: bool) -> None:
    """Adds the tokens that only the settings have, and follows their word on the space before a text.

    It changes nothing that leaves the ids as they are, because token files know their tokenizer by its checksum.
    `converted` says that the engine was built from a tokenizer.model.
    """
    added = _add_listed_tokens(engine, settings)
    missing = [token for token in special_tokens(settings) if engine.token_to_id(token) is None]
    engine.add_special_tokens(missing)

    tokenizer_class = str(settings.get("tokenizer_class"))
    prefix_space = settings.get("add_prefix_space")
    if tokenizer_class.startswith("GPT2") and isinstance(engine.pre_tokenizer, pre_tokenizers.ByteLevel):
        if prefix_space is not None:
            engine.pre_tokenizer.add_prefix_space = bool(prefix_space)
    elif tokenizer_class.startswith("Llama") and getattr(engine.model, "byte_fallback", False):
        has_new_words = any(not token.special for token in added)
        refuses_legacy = converted and settings.get("legacy") is False
        contradicts_file = isinstance(prefix_space, bool) and prefix_space != _prepends_space(engine)
        if has_new_words or refuses_legacy or contradicts_file:
            _use_metaspace(engine, prefix_space=prefix_space is not False, legacy=bool(settings.get("legacy")))


def _add_listed_tokens(engine: Tokenizer, settings: Settings) -> list[AddedToken]:
    """Adds each token of the settings that the engine lacks, or has with flags that give other ids. Returns those."""
    in_engine = {token.content: token for token in engine.get_added_tokens_decoder().values()}
    special = special_tokens(settings)
    listed = settings["added_tokens_decoder"].values()
    from_old_file = {token["content"] for token in listed if token.get(_FROM_OLD_FILE)}
    added = []
    for token in added_tokens(settings).values():
        if token.content in special:
            token.special = True
        known = in_engine.get(token.content)
        if known:
            both_are_special = known.special and token.special
            if token.content in from_old_file or both_are_special or known == token:
                continue
        engine.add_tokens([token])
        added.append(token)
    return added


def _prepends_space(engine: Tokenizer) -> bool:
    pre_tokenizer = json.loads(engine.to_str())["pre_tokenizer"] or {}
    return pre_tokenizer.get("prepend_scheme") != "never"


def _use_metaspace(engine: Tokenizer, prefix_space: bool, legacy: bool) -> None:
    """SentencePiece puts a space before every text. transformers' Llama tokenizer has rules of its own for that."""
    scheme = "never"
    if prefix_space:
        scheme = "always" if legacy else "first"
    engine.normalizer = None
    engine.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix_space:
        steps.append(decoders.Strip(" ", left=1))
    engine.decoder = decoders.Sequence(steps)


def kept_settings(settings: Settings, engine: Tokenizer) -> Settings:
    """Returns what still holds once the tokenizer is one tokenizer.json: its templates and its named tokens.

    Code to run, truncation, and the switches that are already worked into that file are left behind.
    """

    def exists(token: Any) -> bool:
        return isinstance(token, str) and engine.token_to_id(token) is not None

    kept = {key: settings.get(key) for key in ("chat_template", "model_max_length", "padding_side")}
    kept |= {key: token for key, token in settings.items() if key.endswith("_token") and exists(token)}
    kept |= _further_special_tokens(settings, keep=exists)
    return {key: value for key, value in kept.items() if value}


def only_added_tokens_named(settings: Settings, engine: Tokenizer) -> Settings:
    """Takes the roles away from ordinary words, such as a `pad_token` of "!". transformers would split text at them."""
    added = {token.content for token in engine.get_added_tokens_decoder().values()}
    words = [token for token in special_tokens(settings) if token not in added]
    kept = {key: value for key, value in settings.items() if not (key.endswith("_token") and value in words)}
    return kept | _further_special_tokens(settings, keep=lambda token: token in added)


def _further_special_tokens(settings: Settings, keep: Callable[[Any], bool]) -> Settings:
    """Returns the two settings for special tokens without a usual role, with only the tokens to `keep`."""
    named = settings.get("extra_special_tokens", {})
    unnamed = settings.get("additional_special_tokens", [])
    return {
        "extra_special_tokens": {name: token for name, token in named.items() if keep(token)},
        "additional_special_tokens": [token for token in unnamed if keep(token)],
    }


def listed_tokens(definition: str, settings: Settings) -> dict[int, Any]:
    """Returns a config's `added_tokens_decoder`. Where the settings list a special token, their flags win."""
    entries = settings.get("added_tokens_decoder", {}).values()
    in_settings = {entry["content"]: entry for entry in entries if _FROM_OLD_FILE not in entry}
    listed = {}
    for token in json.loads(definition)["added_tokens"]:
        index = token.pop("id")
        if token["special"]:
            entry = in_settings.get(token["content"], {})
            token |= {flag: value for flag, value in entry.items() if flag in _MATCHING_FLAGS}
        listed[index] = token
    return listed


def _read(path: Path) -> Settings:
    return read_json_object(path) if path.exists() else {}


def _text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token
