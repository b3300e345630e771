"""The files that transformers keeps beside a tokenizer, merged in its order of precedence and applied as it does."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from trainer.errors import InputError
from trainer.storage.textfile import read_json_object, read_text

_TEMPLATES = "additional_chat_templates"
SETTINGS_FILES = ["special_tokens_map.json", "added_tokens.json", "chat_template.jinja", f"{_TEMPLATES}/*.jinja"]
_ROLES = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
Settings = dict[str, Any]


def read_settings(folder: Path) -> Settings:
    """Returns the folder's tokenizer_config.json with the other files worked in, and each named token as its text."""
    settings = _read(folder / "tokenizer_config.json")
    try:
        if "added_tokens_decoder" not in settings:
            settings |= _read(folder / "special_tokens_map.json")
        lists = [settings.pop(key, None) or [] for key in ("extra_special_tokens", "additional_special_tokens")]
        named = next((tokens for tokens in lists if isinstance(tokens, dict)), {})
        settings = {key: _text(value) if key.endswith("_token") else value for key, value in settings.items()}
        settings["extra_special_tokens"] = {key: _text(token) for key, token in named.items()}
        settings["additional_special_tokens"] = [_text(t) for tokens in lists if tokens is not named for t in tokens]
        if "added_tokens_decoder" not in settings:
            special = special_tokens(settings)
            settings["added_tokens_decoder"] = {
                index: {"content": text, "special": text in special, "normalized": text not in special, "old": True}
                for text, index in _read(folder / "added_tokens.json").items()
            }
        added_tokens(settings)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"The tokenizer's settings in {folder} list a token in a form that is not known.") from error

    files = {path.stem: path for path in sorted((folder / _TEMPLATES).glob("*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if list(files) == ["default"]:
        settings["chat_template"] = read_text(files["default"])
    elif files:
        settings["chat_template"] = [{"name": name, "template": read_text(path)} for name, path in files.items()]
    return settings


def added_tokens(settings: Settings) -> dict[int, AddedToken]:
    listed = sorted((int(index), token) for index, token in settings.get("added_tokens_decoder", {}).items())
    return {
        index: AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token})
        for index, token in listed
    }


def special_tokens(settings: Settings) -> list[str]:
    """Lists the tokens that the settings name, in the order in which transformers gives the new ones an id."""
    keys = [*_ROLES, *(key for key in settings if key.endswith("_token") and key not in _ROLES)]
    named = [*map(settings.get, keys), *settings.get("extra_special_tokens", {}).values()]
    return [
        token for token in named + settings.get("additional_special_tokens", []) if token and isinstance(token, str)
    ]


def apply_settings(engine: Tokenizer, settings: Settings, converted: bool) -> None:
    """Adds the tokens that only the settings have, and follows their word on the space before a text.

    It changes nothing that leaves the ids as they are, because token files know their tokenizer by its checksum.
    """
    has = {token.content: token for token in engine.get_added_tokens_decoder().values()}
    special, new_words = special_tokens(settings), False
    from_old_file = {token["content"] for token in settings["added_tokens_decoder"].values() if token.get("old")}
    for token in added_tokens(settings).values():
        token.special |= token.content in special
        known = has.get(token.content)
        if not known or not (token.content in from_old_file or (known.special and token.special) or known == token):
            engine.add_tokens([token])
            new_words |= not token.special
    engine.add_special_tokens([token for token in special if engine.token_to_id(token) is None])

    kind, prefix_space = str(settings.get("tokenizer_class")), settings.get("add_prefix_space")
    if kind.startswith("GPT2") and isinstance(engine.pre_tokenizer, pre_tokenizers.ByteLevel):
        if prefix_space is not None:
            engine.pre_tokenizer.add_prefix_space = bool(prefix_space)
    elif kind.startswith("Llama") and getattr(engine.model, "byte_fallback", False):
        spelled = json.loads(engine.to_str())["pre_tokenizer"] or {}
        spaced = spelled.get("prepend_scheme") != "never"
        if new_words or (converted and settings.get("legacy") is False) or prefix_space is (not spaced):
            _use_metaspace(engine, prefix_space is not False, bool(settings.get("legacy")))


def _use_metaspace(engine: Tokenizer, prefix_space: bool, legacy: bool) -> None:
    """SentencePiece puts a space before every text. transformers' Llama tokenizer has rules of its own for that."""
    scheme = ("always" if legacy else "first") if prefix_space else "never"
    engine.normalizer = None
    engine.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    engine.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefix_space)


def kept_settings(settings: Settings, engine: Tokenizer) -> Settings:
    """Returns what still holds once the tokenizer is one tokenizer.json: its templates and its named tokens.

    Code to run, truncation, and the switches that are already worked into that file are left behind.
    """

    def exists(token: Any) -> bool:
        return isinstance(token, str) and engine.token_to_id(token) is not None

    kept = {key: settings.get(key) for key in ("chat_template", "model_max_length", "padding_side")}
    kept |= {key: token for key, token in settings.items() if key.endswith("_token") and exists(token)}
    kept["extra_special_tokens"] = {key: t for key, t in settings.get("extra_special_tokens", {}).items() if exists(t)}
    kept["additional_special_tokens"] = list(filter(exists, settings.get("additional_special_tokens", [])))
    return {key: value for key, value in kept.items() if value}


def only_added_tokens_named(settings: Settings, engine: Tokenizer) -> Settings:
    """Takes the roles away from ordinary words, such as a `pad_token` of "!". transformers would split text at them."""
    added = {token.content for token in engine.get_added_tokens_decoder().values()}
    words = [token for token in special_tokens(settings) if token not in added]
    kept = {key: value for key, value in settings.items() if not (key.endswith("_token") and value in words)}
    named = settings.get("extra_special_tokens", {})
    kept["extra_special_tokens"] = {key: token for key, token in named.items() if token in added}
    kept["additional_special_tokens"] = [t for t in settings.get("additional_special_tokens", []) if t in added]
    return kept


def listed_tokens(definition: str, settings: Settings) -> dict[int, Any]:
    """Returns a config's `added_tokens_decoder`. Where the settings list a special token, their flags win."""
    own = {token["content"]: token for token in settings.get("added_tokens_decoder", {}).values() if "old" not in token}
    listed = {token.pop("id"): token for token in json.loads(definition)["added_tokens"]}
    for token in listed.values():
        if token["special"]:
            token |= {flag: value for flag, value in own.get(token["content"], {}).items() if flag in _FLAGS[:-1]}
    return listed


def _read(path: Path) -> Settings:
    return read_json_object(path) if path.exists() else {}


def _text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token
