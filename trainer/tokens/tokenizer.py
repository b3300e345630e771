"""Tokenizers. Whatever its origin, each becomes a `tokenizer.json`, which travels with the data to the export."""

import contextlib
import functools
import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
import tokenizers

from trainer.errors import InputError
from trainer.storage import hub
from trainer.storage.folder import Folder, LocalFolder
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

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
MODEL_FILE = "tokenizer.model"
_VOCABULARIES = [TOKENIZER_FILES[0], MODEL_FILE, "vocab.json"]  # The first that a folder has is the one that counts.
PUBLISHED_FILES = [*TOKENIZER_FILES, *_VOCABULARIES[1:], "merges.txt", *SETTINGS_FILES, "config.json", GENERATION_FILE]
_MARKUP = re.compile(r"<.+>|\[.+\]")
DOUBT = "not_for_these_weights"  # In a checkpoint's tokenizer_config.json: why an export leaves this tokenizer out.
ENDS_TURNS = "eos_token_ends_turns"  # There too: eos_token is that of an answer, and may not be that of a document.


def is_markup(token: str) -> bool:
    """Whether a token looks like <pad> or [SEP], and so is no word of a text."""
    return bool(_MARKUP.fullmatch(token))


@dataclass(frozen=True)
class Tokenizer:
    name: str
    definition: str  # The text of a tokenizer.json.
    begin_token: str | None
    end_token: str  # Empty where `read_tokenizer` has found none.
    settings: Settings = field(default_factory=dict, compare=False)
    model_file: bytes | None = field(default=None, compare=False, repr=False)  # The tokenizer.model that it came with.

    @functools.cached_property
    def engine(self) -> tokenizers.Tokenizer:
        engine = tokenizers.Tokenizer.from_str(self.definition)
        engine.encode_special_tokens = True  # Text that looks like a special token stays text.
        engine.no_padding()
        engine.no_truncation()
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
        needed = (index for token, index in self.words.items() if not is_markup(token))
        return max(*needed, self.begin_id or 0, self.end_id or 0) + 1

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
        named = {}
        for key, of_documents in (("bos_token", self.begin_token), ("eos_token", self.end_token)):
            choices = [kept.get(key), of_documents] if is_chat else [of_documents, kept.get(key)]
            named[key] = next(filter(None, choices), None)
        return named

    def prompt_engine(self) -> tokenizers.Tokenizer:
        """Returns a new engine that reads a special token's text as that token, as transformers does in a prompt."""
        engine = tokenizers.Tokenizer.from_str(self.definition)
        engine.no_padding()
        engine.no_truncation()
        added = {token.content for token in engine.get_added_tokens_decoder().values()}
        engine.add_special_tokens([token for token in self.special_tokens if token not in added])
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
        ours, theirs = (json.loads(tokenizer.definition) for tokenizer in (self, other))
        shared = min(self.vocab_size, other.vocab_size)

        def counts(token: dict) -> bool:
            return not (token["special"] or (token["id"] >= shared and is_markup(token["content"])))

        for parts in (ours, theirs):
            ignored = {token["content"] for token in parts["added_tokens"] if not counts(token)}
            parts["added_tokens"] = list(filter(counts, parts["added_tokens"]))
            if isinstance(vocab := parts["model"]["vocab"], dict):
                parts["model"]["vocab"] = {token: index for token, index in vocab.items() if token not in ignored}
        return all(ours[part] == theirs[part] for part in ("normalizer", "pre_tokenizer", "added_tokens", "model"))

    def with_document_ids(self, begin_id: int | None, end_id: int) -> "Tokenizer":
        begin = None if begin_id is None else self.engine.id_to_token(begin_id)
        return replace(self, begin_token=begin, end_token=self.engine.id_to_token(end_id) or self.end_token)

    def as_published(self) -> "Tokenizer":
        """Returns it with the begin token that transformers would give a prompt, unless data of ours says more."""
        if document_tokens.decided(self.settings):
            return self
        before = document_tokens.added_around(self.engine)[0]
        named = self.begin_token if self.settings.get("add_bos_token") else None
        return replace(self, begin_token=before[0] if before else named)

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
        """Returns the files that transformers needs to load it, and the tokenizer.model that it came with.

        They name the general class. transformers 5 rebuilds a tokenizer of any other class by that class's own rules,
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
        contents = self.definition.encode(), json.dumps(settings, indent=2).encode()
        files = dict(zip(TOKENIZER_FILES, contents, strict=True))
        return files | ({MODEL_FILE: self.model_file} if self.model_file else {})


def load_tokenizer(name: str, end_token: str | None = None, begin_token: str | None = None) -> Tokenizer:
    """Loads `bytes`, a tokenizer.json, one of Meta's tokenizer.model files, a tokenizer's folder, or a hub id.

    The two tokens take the place of the tokenizer's own. A `begin_token` of "" or "none" means that there is none.
    """
    tokenizer = read_tokenizer(name)
    if name == "bytes" and end_token not in (None, tokenizer.end_token):
        raise InputError(f"The bytes tokenizer ends documents with {tokenizer.end_token}. Leave out --end-token.")
    begin = tokenizer.begin_token if begin_token is None else None if begin_token in ("", "none") else begin_token
    end = end_token or tokenizer.end_token
    for flag, token in (("--end-token", end), ("--begin-token", begin)):
        if token is not None and tokenizer.engine.token_to_id(token) is None:
            problem = f"has no token {token!r}" if token else "has no known token that ends a plain document"
            raise InputError(f"{name} {problem}. Name one of its tokens with {flag}.")
    if begin == end and not begin_token:  # Where one token does both jobs, it stands once between documents.
        begin = None
    unchanged = (begin, end) == (tokenizer.begin_token, tokenizer.end_token)
    return tokenizer if unchanged else replace(tokenizer, begin_token=begin, end_token=end)


def read_tokenizer(name: str) -> Tokenizer:
    """Loads a tokenizer as `load_tokenizer` does, also one that has no end token."""
    if name == "bytes":
        return Tokenizer(name, conversion.byte_level(), *conversion.LLAMA3_BOS_EOS)
    path = hub.locate("The tokenizer", name, PUBLISHED_FILES)
    if path.is_dir():
        path /= next((file for file in _VOCABULARIES if (path / file).exists()), _VOCABULARIES[0])
    settings, is_json = read_settings(path.parent), path.suffix.lower() == ".json"
    is_folders_own = path.name in _VOCABULARIES
    if path.name == "vocab.json":
        text = conversion.from_vocab_and_merges(path, str(settings.get("tokenizer_class", "GPT2")))
    else:
        added = added_tokens(settings) if is_folders_own else {}
        text = read_text(path) if is_json else conversion.from_model_file(path, added=added)
    try:
        engine = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"{path} is not a tokenizer.json: {error}.") from error
    if not is_json and settings.get("add_bos_token") is False:
        engine.post_processor = None
    if is_folders_own:
        apply_settings(engine, settings, converted=not is_json)
    definition, ids = engine.to_str(), []
    engine.no_padding()
    engine.no_truncation()
    with contextlib.suppress(InputError):  # A model's files may be another matter than the tokenizer beside them.
        ids = end_ids(read_generation_config(LocalFolder(str(path.parent))))
    begin, end = document_tokens.choose(engine, settings, ids)
    model_file = path.with_name(MODEL_FILE) if is_json else path
    content = model_file.read_bytes() if (is_folders_own or not is_json) and model_file.is_file() else None
    if content and content.startswith(b"version https://git-lfs"):
        console.warn(f"{model_file} is a Git LFS pointer, and is left out.")
        content = None
    begin = None if begin == end and not document_tokens.decided(settings) else begin
    return Tokenizer(name, definition, begin, end or "", settings, content)


def stored_files(folder: Folder) -> dict[str, bytes]:
    files = {name: content for name in (*TOKENIZER_FILES, MODEL_FILE) if (content := folder.read(name))}
    if b"auto_map" in (settings := files.get(TOKENIZER_FILES[1], b"")):  # It names code for transformers to run.
        kept = {key: value for key, value in json.loads(settings).items() if key != "auto_map"}
        files[TOKENIZER_FILES[1]] = json.dumps(kept, indent=2).encode()
    return files


def stored_tokenizer(folder: Folder) -> Tokenizer | None:
    """Loads the tokenizer of a model's folder, of token files or of a checkpoint, if there is one."""
    if not folder.files().keys() & set(_VOCABULARIES):
        return None
    is_local = not folder.url.startswith("s3://")
    return (
        read_tokenizer(str(Path(folder.url).absolute())) if is_local else from_files(stored_files(folder), folder.url)
    )


def from_files(files: dict[str, bytes], name: str) -> Tokenizer:
    with tempfile.TemporaryDirectory() as scratch:
        for file, content in files.items():
            Path(scratch, file).write_bytes(content)
        return replace(read_tokenizer(scratch), name=name)
