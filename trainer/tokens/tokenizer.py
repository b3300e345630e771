"""Tokenizers. Whatever its origin, each becomes a `tokenizer.json`, which travels with the data to the export."""

import functools
import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import tokenizers

from trainer.errors import InputError
from trainer.tokens import conversion
from trainer.util import hub
from trainer.util.storage import Folder
from trainer.util.textfile import read_json_object, read_text

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
# Pretraining's begin and end tokens, for Llama 3 and 2. A chat model's config would name its end-of-turn token.
_LLAMA_BOS_EOS = [conversion.LLAMA3_BOS_EOS, ("<s>", "</s>")]
# In a tokenizer_config.json of ours: its two tokens are those that the data was made with.
_DECIDED = "marks_documents"


@dataclass(frozen=True)
class Tokenizer:
    name: str
    definition: str  # The text of a tokenizer.json.
    begin_token: str | None
    end_token: str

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

    @property
    def begin_id(self) -> int | None:
        return None if self.begin_token is None else self.engine.token_to_id(self.begin_token)

    @property
    def end_id(self) -> int:
        return cast(int, self.engine.token_to_id(self.end_token))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.definition.encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns each text's ids, with no begin or end token. It uses all cores."""
        if self.name == "bytes":
            return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]
        encodings = self.engine.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]

    def files(self) -> dict[str, bytes]:
        """Returns the files that transformers needs to load it."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.begin_token,
            "eos_token": self.end_token,
            _DECIDED: True,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        contents = self.definition.encode(), json.dumps(settings, indent=2).encode()
        return dict(zip(TOKENIZER_FILES, contents, strict=True))


def load_tokenizer(name: str, end_token: str | None = None) -> Tokenizer:
    """Loads `bytes`, a tokenizer.json, one of Meta's tokenizer.model files, the folder of either, or a hub id."""
    if name == "bytes":
        if end_token not in (None, _LLAMA_BOS_EOS[0][1]):
            raise InputError(f"The bytes tokenizer ends documents with {_LLAMA_BOS_EOS[0][1]}. Leave out --end-token.")
        return Tokenizer(name, conversion.byte_level(), *_LLAMA_BOS_EOS[0])
    path = hub.locate("The tokenizer", name, [*TOKENIZER_FILES, "tokenizer.model"])
    if path.is_dir():
        only_metas = (path / "tokenizer.model").exists() and not (path / "tokenizer.json").exists()
        path /= "tokenizer.model" if only_metas else "tokenizer.json"
    text = read_text(path) if path.suffix.lower() == ".json" else conversion.from_model_file(path)
    try:
        engine = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"{path} is not a tokenizer.json: {error}.") from error
    return Tokenizer(name, engine.to_str(), *_bos_and_eos(engine, path, end_token))


def stored_files(folder: Folder) -> dict[str, bytes]:
    files = {name: content for name in TOKENIZER_FILES if (content := folder.read(name))}
    if b"auto_map" in (settings := files.get(TOKENIZER_FILES[1], b"")):  # It names code for transformers to run.
        kept = {key: value for key, value in json.loads(settings).items() if key != "auto_map"}
        files[TOKENIZER_FILES[1]] = json.dumps(kept, indent=2).encode()
    return files


def stored_tokenizer(folder: Folder) -> Tokenizer | None:
    if TOKENIZER_FILES[0] not in (files := stored_files(folder)):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        return load_tokenizer(scratch)


def _bos_and_eos(engine: tokenizers.Tokenizer, path: Path, end_token: str | None) -> tuple[str | None, str]:
    settings_path = path.with_name("tokenizer_config.json")
    settings = read_json_object(settings_path) if settings_path.exists() else {}
    named = [settings.get(key) for key in ("bos_token", "eos_token")]
    configured = [token.get("content") if isinstance(token, dict) else token for token in named]
    # A large vocabulary may hold "</s>" as ordinary text, so a guess has to be an added token.
    added = {token.content for token in engine.get_added_tokens_decoder().values()}
    choices: list[Any] = [configured] if settings.get(_DECIDED) else []
    choices += [pair for pair in _LLAMA_BOS_EOS if added.issuperset(pair)]
    choices += [tuple(configured), (None, "<|endoftext|>"), (None, end_token)]
    for begin, usual_end in choices:
        end = end_token or usual_end
        if usual_end and engine.token_to_id(usual_end) is not None and engine.token_to_id(end) is not None:
            # Where one token does both jobs, it stands once between documents.
            return (begin if begin and begin != end and engine.token_to_id(begin) is not None else None), end
    problem = f"has no token {end_token!r}" if end_token else "has no end-of-text token that is known"
    raise InputError(f"{path} {problem}. Name one of its tokens with --end-token.")
