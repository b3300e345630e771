"""The manifest that `prepare` writes last, beside its token files."""

import json
import re
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path

from trainer.errors import InputError
from trainer.formats.megatron import MASK_SUFFIX
from trainer.storage.folder import Folder, as_folder
from trainer.storage.textfile import parse_json_object
from trainer.tokens.tokenizer import MODEL_FILE, TOKENIZER_FILES

MANIFEST = "manifest.json"
PREFIX = "tokens"
SKIPPED = "skipped-records.txt"
GROUPS = ".groups.json"  # It marks a folder whose sources --split-by has finished.
UNFINISHED = ".unfinished.json"  # An output in S3 has it from before its first token file until after its manifest.
DATA_FILES = [f"{PREFIX}{suffix}" for suffix in (".bin", ".idx", MASK_SUFFIX)]
OUTPUT_FILES = (MANIFEST, *DATA_FILES, *TOKENIZER_FILES, MODEL_FILE, SKIPPED)
# These take their place in S3. A name has a number and a digest, which no other tool's name is likely to have.
FILE_OF_A_PART = re.compile(rf"{PREFIX}-\d{{6,}}-[0-9a-f]{{16}}\.(bin|idx|mask)")
_FORMAT = "trainer-tokens"
_TEXT_VERSION = 1
_EXAMPLES_VERSION = 2  # Release 0.1.0 would train on the prompts, so it must refuse examples.
_PARTS_VERSION = 3  # The tokens lie in several pairs of files.


def is_output_name(name: str) -> bool:
    """Whether `prepare` may write a file of this name, on a disk or in S3."""
    return name in OUTPUT_FILES or bool(FILE_OF_A_PART.fullmatch(name))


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
    parts: dict[str, int] | None = None  # The tokens of each pair of files, by its prefix, unless that is PREFIX alone.
    # Only examples have the rest.
    counted_tokens: int | None = None  # Those that count in the loss.
    turn_end_id: int | None = None  # The token that ends an answer, if one does.

    @property
    def has_examples(self) -> bool:
        return self.counted_tokens is not None

    @property
    def tokens_by_prefix(self) -> dict[str, int]:
        """The pairs of files that the manifest describes. They are read in the order of their names."""
        return self.parts or {PREFIX: self.tokens}

    def write(self, folder: Path | Folder) -> None:
        folder = as_folder(folder)
        content = {"format": _FORMAT, "format_version": self._version, **asdict(self)}
        if not self.parts:
            del content["parts"]
        if not self.has_examples:
            del content["counted_tokens"], content["turn_end_id"]
        folder.write(MANIFEST, json.dumps(content, indent=2).encode() + b"\n")

    @property
    def _version(self) -> int:
        """The oldest version that can say all of this."""
        if self.parts:
            return _PARTS_VERSION
        return _EXAMPLES_VERSION if self.has_examples else _TEXT_VERSION

    @classmethod
    def read(cls, folder: Path | Folder) -> "TokenManifest | None":
        """Reads the folder's manifest. Returns None where there is none, or it is another tool's."""
        folder = as_folder(folder)
        stored = folder.read(MANIFEST)
        if stored is None:
            return None
        path = folder.path_of(MANIFEST)
        content = parse_json_object(stored, path)
        if content.get("format") != _FORMAT:
            return None
        version = content.get("format_version")
        if version not in (_TEXT_VERSION, _EXAMPLES_VERSION, _PARTS_VERSION):
            raise InputError(f"{path} has format version {version}. Upgrade the trainer to read it.")
        values = {}
        for field in fields(cls):
            if field.name in content:
                values[field.name] = content[field.name]
            elif field.default is MISSING:
                raise InputError(f"{path} is damaged: it has no {field.name}.")
        return cls(**values)
