"""Tokenizers. Whatever its origin, each becomes a `tokenizer.json`, which travels with the data to the export."""

import functools
import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import tokenizers

from trainer.errors import InputError
from trainer.storage import hub
from trainer.storage.folder import Folder, LocalFolder, on_a_disk
from trainer.storage.textfile import read_text
from trainer.tokens import conversion, document_tokens
from trainer.tokens.generation import GENERATION_FILE, end_ids, read_generation_config
from trainer.tokens.settings import (
    SETTINGS_FILES,
    Settings,
    added_tokens,
    apply_settings,
    kept_settings,
    listed_tokens,
    read_settings,
    special_tokens,
)
from trainer.util import console

_DEFINITION_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
_GPT2_VOCABULARY_FILE = "vocab.json"
MODEL_FILE = "tokenizer.model"
TOKENIZER_FILES = [_DEFINITION_FILE, CONFIG_FILE]
_VOCABULARIES = [_DEFINITION_FILE, MODEL_FILE, _GPT2_VOCABULARY_FILE]  # The first that a folder has is the one to read.
PUBLISHED_FILES = [
    *TOKENIZER_FILES,
    MODEL_FILE,
    _GPT2_VOCABULARY_FILE,
    "merges.txt",
    *SETTINGS_FILES,
    "config.json",
    GENERATION_FILE,
]

# These are keys of our own in a checkpoint's tokenizer_config.json.
DOUBT = "not_for_these_weights"  # It says why an export leaves this tokenizer out.
ENDS_TURNS = "eos_token_ends_turns"  # It says that eos_token ends an answer, and may not be what ends a document.

_MARKUP = re.compile(r"<.+>|\[.+\]")


def is_markup(token: str) -> bool:
    """Whether a token looks like <pad> or [SEP], and so is no word of a text."""
    return bool(_MARKUP.fullmatch(token))


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer.json, the tokens that go around a document, and the settings that transformers keeps beside it."""

    name: str
    definition: str  # The text of a tokenizer.json.
    begin_token: str | None
    end_token: str  # Empty where `read_tokenizer` has found none.
    settings: Settings = field(default_factory=dict, compare=False)
    model_file: bytes | None = field(default=None, compare=False, repr=False)  # The tokenizer.model that it came with.

    @functools.cached_property
    def engine(self) -> tokenizers.Tokenizer:
        """The library's tokenizer, for documents. Text that looks like a special token stays text."""
        engine = self._new_engine()
        engine.encode_special_tokens = True
        return engine

    @functools.cached_property
    def vocab_size(self) -> int:
        """The number of ids, with the special tokens, which may lie beyond the size that a tokenizer reports."""
        return max(self.engine.get_vocab(with_added_tokens=True).values()) + 1

    @functools.cached_property
    def words(self) -> dict[str, int]:
        """The tokens that text can give: all but the special ones."""
        special = {token.content for token in self.engine.get_added_tokens_decoder().values() if token.special}
        return {token: index for token, index in self.engine.get_vocab().items() if token not in special}

    @property
    def needed_vocab_size(self) -> int:
        """The ids that a model must have. Published tokenizers often have a token such as <pad> beyond them."""
        word_ids = [index for token, index in self.words.items() if not is_markup(token)]
        return max(*word_ids, self.begin_id or 0, self.end_id or 0) + 1

    @property
    def begin_id(self) -> int | None:
        return None if self.begin_token is None else self.engine.token_to_id(self.begin_token)

    @property
    def end_id(self) -> int:
        return self.id_of(self.end_token)

    def id_of(self, known_token: str) -> int:
        return cast(int, self.engine.token_to_id(known_token))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.definition.encode()).hexdigest()

    @property
    def named_tokens(self) -> dict[str, str | None]:
        """The `bos_token` and the `eos_token`. Those of a chat model may not be the ones around a document."""
        kept = kept_settings(self.settings, self.engine)
        is_chat = "chat_template" in kept or self.settings.get(ENDS_TURNS)
        if is_chat:
            return {
                "bos_token": kept.get("bos_token") or self.begin_token or None,
                "eos_token": kept.get("eos_token") or self.end_token or None,
            }
        return {
            "bos_token": self.begin_token or kept.get("bos_token"),
            "eos_token": self.end_token or kept.get("eos_token"),
        }

    def prompt_engine(self) -> tokenizers.Tokenizer:
        """Returns a new engine that reads a special token's text as that token, as transformers does in a prompt."""
        engine = self._new_engine()
        added = {token.content for token in engine.get_added_tokens_decoder().values()}
        engine.add_special_tokens([token for token in self.special_tokens if token not in added])
        return engine

    def _new_engine(self) -> tokenizers.Tokenizer:
        engine = tokenizers.Tokenizer.from_str(self.definition)
        engine.no_padding()
        engine.no_truncation()
        return engine

    @functools.cached_property
    def special_tokens(self) -> list[str]:
        """The tokens that a prompt can spell out, and that a document's text does not give."""
        added = self.engine.get_added_tokens_decoder().values()
        ordinary = {token.content for token in added if not token.special}
        # A vocabulary may hold a named token as an ordinary one, as GPT-2's vocab.json does.
        named = [*self.named_tokens.values(), *filter(is_markup, special_tokens(self.settings))]
        known = [token for token in named if token and self.engine.token_to_id(token) is not None]
        special = [token.content for token in added if token.special] + known
        return [token for token in dict.fromkeys(special) if token not in ordinary]

    @functools.cached_property
    def _engine_with_special_tokens(self) -> tokenizers.Tokenizer:
        return self.prompt_engine()

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Whether both give any text the same ids. They may differ in what they put around it."""
        if self.definition == other.definition:
            return True
        shared_ids = min(self.vocab_size, other.vocab_size)
        return _encoding_rules(self.definition, shared_ids) == _encoding_rules(other.definition, shared_ids)

    def with_document_ids(self, begin_id: int | None, end_id: int) -> "Tokenizer":
        """Returns the tokenizer with these tokens around a document. It keeps its end token if it lacks `end_id`."""
        begin = None if begin_id is None else self.engine.id_to_token(begin_id)
        end = self.engine.id_to_token(end_id) or self.end_token
        return replace(self, begin_token=begin, end_token=end)

    def as_published(self) -> "Tokenizer":
        """Returns it with the begin token that transformers would give a prompt, unless data of ours says more."""
        if document_tokens.recorded_tokens(self.settings):
            return self
        added_before = document_tokens.added_around(self.engine).before
        if added_before:
            return replace(self, begin_token=added_before[0])
        if self.settings.get("add_bos_token"):
            return self
        return replace(self, begin_token=None)

    def encode(self, texts: Sequence[str], with_special_tokens: bool = False) -> list[np.ndarray]:
        """Returns each text's ids, with no begin or end token. It uses all cores.

        The spelling of a special token is only text, unless `with_special_tokens` makes it that token.
        """
        if self.name == "bytes" and not with_special_tokens:
            return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]
        engine = self._engine_with_special_tokens if with_special_tokens else self.engine
        encodings = engine.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]

    def files(self) -> dict[str, bytes]:
        """Returns the files that transformers needs to load it, and the tokenizer.model that it came with."""
        files = {
            _DEFINITION_FILE: self.definition.encode(),
            CONFIG_FILE: json.dumps(self._config(), indent=2).encode(),
        }
        if self.model_file:
            files[MODEL_FILE] = self.model_file
        return files

    def _config(self) -> Settings:
        """Returns the content of tokenizer_config.json.

        It names the general class. transformers 5 rebuilds a tokenizer of any other class by that class's own rules,
        which then split some text otherwise than the tokenizer.json does.
        """
        kept = kept_settings(self.settings, self.engine)
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": None,
            **kept,
            **{key: token for key, token in self.named_tokens.items() if token},
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **{key: self.settings[key] for key in (DOUBT, ENDS_TURNS) if self.settings.get(key)},
        }
        settings |= document_tokens.record(self.begin_token, self.end_token, settings)
        if getattr(self.engine.pre_tokenizer, "add_prefix_space", False):
            settings["add_prefix_space"] = True  # Without it, transformers 4 turns the tokenizer.json's switch off.
        if self.end_token and self.begin_token in (None, settings["bos_token"]):
            settings["add_bos_token"] = bool(self.begin_token)  # Without it, llama.cpp goes by the tokenizer's family.
        # A template needs its tokens' flags. Programs that read a tokenizer.model find the added tokens here.
        if self.model_file or "chat_template" in kept:
            settings["added_tokens_decoder"] = listed_tokens(self.definition, self.settings)
        return settings


def _encoding_rules(definition: str, shared_ids: int) -> dict[str, Any]:
    """Returns the parts of a tokenizer.json that decide a text's ids, for a comparison with another tokenizer.

    Special tokens are left out, and so is markup such as <pad> beyond the `shared_ids` that both tokenizers have.
    """
    parts = json.loads(definition)
    added_words = []
    ignored = set()
    for token in parts["added_tokens"]:
        is_extra_markup = token["id"] >= shared_ids and is_markup(token["content"])
        if token["special"] or is_extra_markup:
            ignored.add(token["content"])
        else:
            added_words.append(token)
    model = parts["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {token: index for token, index in model["vocab"].items() if token not in ignored}
    return {
        "normalizer": parts["normalizer"],
        "pre_tokenizer": parts["pre_tokenizer"],
        "added_tokens": added_words,
        "model": model,
    }


def load_tokenizer(name: str, end_token: str | None = None, begin_token: str | None = None) -> Tokenizer:
    """Loads `bytes`, a tokenizer.json, one of Meta's tokenizer.model files, a tokenizer's folder, or a hub id.

    The two tokens take the place of the tokenizer's own. A `begin_token` of "" or "none" means that there is none.
    """
    tokenizer = read_tokenizer(name)
    if name == "bytes" and end_token not in (None, tokenizer.end_token):
        raise InputError(f"The bytes tokenizer ends documents with {tokenizer.end_token}. Leave out --end-token.")
    end = end_token or tokenizer.end_token
    _require_token(tokenizer, end, "--end-token")

    begin = tokenizer.begin_token if begin_token is None else begin_token
    if begin_token in ("", "none"):
        begin = None
    if begin is not None:
        _require_token(tokenizer, begin, "--begin-token")
    if begin == end and not begin_token:  # Where one token does both jobs, it stands once between documents.
        begin = None

    if begin == tokenizer.begin_token and end == tokenizer.end_token:
        return tokenizer  # A copy would have to build its engine again.
    return replace(tokenizer, begin_token=begin, end_token=end)


def _require_token(tokenizer: Tokenizer, token: str, flag: str) -> None:
    if tokenizer.engine.token_to_id(token) is None:
        problem = f"has no token {token!r}" if token else "has no known token that ends a plain document"
        raise InputError(f"{tokenizer.name} {problem}. Name one of its tokens with {flag}.")


def read_tokenizer(name: str) -> Tokenizer:
    """Loads a tokenizer as `load_tokenizer` does, also one that has no end token."""
    if name == "bytes":
        begin_of_text, end_of_text = conversion.LLAMA3_BOS_EOS
        return Tokenizer(name, conversion.byte_level(), begin_token=begin_of_text, end_token=end_of_text)
    path = hub.locate("The tokenizer", name, PUBLISHED_FILES)
    if path.is_dir():
        path = _vocabulary_in(path)
    settings = read_settings(path.parent)
    engine = _read_engine(path, settings)
    definition = engine.to_str()

    engine.no_padding()
    engine.no_truncation()
    begin, end = document_tokens.choose(engine, settings, _models_end_ids(path.parent))
    if begin == end and not document_tokens.recorded_tokens(settings):
        begin = None  # Where one token does both jobs, it stands once between documents.
    model_file = _read_model_file(path)
    return Tokenizer(name, definition, begin, end or "", settings, model_file)


def _vocabulary_in(folder: Path) -> Path:
    """Returns the file to read. If the folder has none, the error from reading this one names what is missing."""
    for name in _VOCABULARIES:
        if (folder / name).exists():
            return folder / name
    return folder / _DEFINITION_FILE


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _read_engine(path: Path, settings: Settings) -> tokenizers.Tokenizer:
    """Reads a vocabulary of any kind. The folder's settings add their tokens only to a file that has a usual name."""
    is_folders_own = path.name in _VOCABULARIES
    is_json = _is_json(path)
    if path.name == _GPT2_VOCABULARY_FILE:
        text = conversion.from_vocab_and_merges(path, str(settings.get("tokenizer_class", "GPT2")))
    elif is_json:
        text = read_text(path)
    else:
        text = conversion.from_model_file(path, added=added_tokens(settings) if is_folders_own else {})
    try:
        engine = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"{path} is not a tokenizer.json: {error}.") from error

    if not is_json and settings.get("add_bos_token") is False:
        engine.post_processor = None
    if is_folders_own:
        apply_settings(engine, settings, converted=not is_json)
    return engine


def _models_end_ids(folder: Path) -> list[int]:
    try:
        return end_ids(read_generation_config(LocalFolder(str(folder))))
    except InputError:  # A fault in a model's files is no fault of the tokenizer beside them.
        return []


def _read_model_file(vocabulary: Path) -> bytes | None:
    """Returns the tokenizer.model that goes with a vocabulary: the file itself, or the one beside a folder's JSON."""
    if not _is_json(vocabulary):
        path = vocabulary
    elif vocabulary.name in _VOCABULARIES:
        path = vocabulary.with_name(MODEL_FILE)
    else:
        return None
    if not path.is_file():
        return None
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        console.warn(f"{path} is a Git LFS pointer, and is left out.")
        return None
    return content


def stored_files(folder: Folder) -> dict[str, bytes]:
    """Returns a folder's tokenizer files. The config loses its `auto_map`, which names code for transformers to run."""
    files = {}
    for name in (*TOKENIZER_FILES, MODEL_FILE):
        content = folder.read(name)
        if content:
            files[name] = content
    if b"auto_map" in files.get(CONFIG_FILE, b""):
        config = json.loads(files[CONFIG_FILE])
        kept = {key: value for key, value in config.items() if key != "auto_map"}
        files[CONFIG_FILE] = json.dumps(kept, indent=2).encode()
    return files


def stored_tokenizer(folder: Folder) -> Tokenizer | None:
    """Loads the tokenizer of a model's folder, of token files or of a checkpoint, if there is one."""
    if folder.files().keys().isdisjoint(_VOCABULARIES):
        return None
    with on_a_disk(folder, PUBLISHED_FILES) as path:
        tokenizer = read_tokenizer(str(path))
    return replace(tokenizer, name=folder.url) if folder.url.startswith("s3://") else tokenizer


def from_files(files: dict[str, bytes], name: str) -> Tokenizer:
    """Loads a tokenizer from the contents of its files, and gives it the `name` for messages."""
    with tempfile.TemporaryDirectory() as scratch:
        for file, content in files.items():
            Path(scratch, file).write_bytes(content)
        return replace(read_tokenizer(scratch), name=name)
