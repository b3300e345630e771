"""The manifest that `prepare` writes last, beside its token files."""

import json
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path

from trainer.errors import InputError
from trainer.formats.megatron import MASK_SUFFIX
from trainer.storage.folder import LocalFolder
from trainer.storage.textfile import read_json_object
from trainer.tokens.tokenizer import MODEL_FILE, TOKENIZER_FILES

MANIFEST = "manifest.json"
PREFIX = "tokens"
SKIPPED = "skipped-records.txt"
_DATA_FILES = [f"{PREFIX}{suffix}" for suffix in (".bin", ".idx", MASK_SUFFIX)]
OUTPUT_FILES = (MANIFEST, *_DATA_FILES, *TOKENIZER_FILES, MODEL_FILE, SKIPPED)
_FORMAT = "trainer-tokens"
_VERSIONS = _OF_TEXT, _OF_EXAMPLES = 1, 2  # Release 0.1.0 would train on the prompts, so it must refuse examples.


@dataclass(frozen=True)
class TokenManifest:
    documents: int
    empty_documents: int
    tokens: int
    largest_id: int
    tokenizer: str
    tokenizer_sha256: str
    vocab_size: int
    begin_id: int | None
    end_id: int
    request: str  # A digest of the inputs and options, which tells a repeated command from a different one.
    skipped_records: int = 0
    tally: dict[str, dict[str, int]] | None = None  # What was made of the records. Releases up to 0.2.0 kept none.
    # Only examples have the rest.
    counted_tokens: int | None = None  # Those that count in the loss.
    turn_end_id: int | None = None  # The token that ends an answer, if one does.

    @property
    def has_examples(self) -> bool:
        return self.counted_tokens is not None

    def write(self, folder: Path) -> None:
        content = {"format": _FORMAT, "format_version": _OF_EXAMPLES if self.has_examples else _OF_TEXT, **asdict(self)}
        if not self.has_examples:
            del content["counted_tokens"], content["turn_end_id"]
        LocalFolder(str(folder)).write(MANIFEST, json.dumps(content, indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "TokenManifest | None":
        """Reads the folder's manifest. Returns None where there is none, or it is another tool's."""
        path = folder / MANIFEST
        if not path.exists() or (content := read_json_object(path)).get("format") != _FORMAT:
            return None
        if (version := content.get("format_version")) not in _VERSIONS:
            raise InputError(f"{path} has format version {version}. Upgrade the trainer to read it.")
        if missing := [field.name for field in fields(cls) if field.name not in content and field.default is MISSING]:
            raise InputError(f"{path} is damaged: it has no {missing[0]}.")
        return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})
