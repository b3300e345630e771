"""The manifest that `prepare` writes last, beside its token files."""

import json
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path

from trainer.errors import InputError
from trainer.formats.megatron import MASK_SUFFIX
from trainer.storage.folder import Folder, LocalFolder
from trainer.storage.textfile import parse_json_object
from trainer.tokens.tokenizer import MODEL_FILE, TOKENIZER_FILES

MANIFEST = "manifest.json"
PREFIX = "tokens"
SKIPPED = "skipped-records.txt"
GROUPS = ".groups.json"  # It marks a folder whose sources --split-by has finished.
_DATA_FILES = [f"{PREFIX}{suffix}" for suffix in (".bin", ".idx", MASK_SUFFIX)]
OUTPUT_FILES = (MANIFEST, *_DATA_FILES, *TOKENIZER_FILES, MODEL_FILE, SKIPPED)
_FORMAT = "trainer-tokens"
_TEXT_VERSION = 1
_EXAMPLES_VERSION = 2  # Release 0.1.0 would train on the prompts, so it must refuse examples.


@dataclass(frozen=True)
class TokenManifest:
    """What a folder of token files holds, and what it was made from."""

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
        version = _EXAMPLES_VERSION if self.has_examples else _TEXT_VERSION
        content = {"format": _FORMAT, "format_version": version, **asdict(self)}
        if not self.has_examples:
            del content["counted_tokens"], content["turn_end_id"]
        LocalFolder(str(folder)).write(MANIFEST, json.dumps(content, indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path | Folder) -> "TokenManifest | None":
        """Reads the folder's manifest. Returns None where there is none, or it is another tool's."""
        if isinstance(folder, Path):
            folder = LocalFolder(str(folder))
        stored = folder.read(MANIFEST)
        if stored is None:
            return None
        path = folder.path_of(MANIFEST)
        content = parse_json_object(stored, path)
        if content.get("format") != _FORMAT:
            return None
        version = content.get("format_version")
        if version not in (_TEXT_VERSION, _EXAMPLES_VERSION):
            raise InputError(f"{path} has format version {version}. Upgrade the trainer to read it.")
        values = {}
        for field in fields(cls):
            if field.name in content:
                values[field.name] = content[field.name]
            elif field.default is MISSING:
                raise InputError(f"{path} is damaged: it has no {field.name}.")
        return cls(**values)
