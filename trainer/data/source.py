"""A source: one stream of tokens, from one or many files."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainer.errors import InputError
from trainer.prepare.writer import TokenWriter
from trainer.tokens import arrow
from trainer.tokens.megatron import TokenFile
from trainer.tokens.token_manifest import PREFIX, TokenManifest
from trainer.util.walk import list_below

_PROBES, _PROBE_TOKENS = 64, 1024


class Source:
    parts: Sequence[TokenFile | arrow.RecordBatch]

    def __init__(self, path: str, name: str) -> None:
        """Opens the token files or the Arrow set at `path`. `name` is what messages call it."""
        self.name = name
        if saved := arrow.dataset_folder(Path(path)):
            self.folder, self.parts, prefixes = saved, arrow.open_batches(saved), []
        else:
            prefixes = _find_prefixes(Path(path))
            self.folder, self.parts = Path(prefixes[0]).parent, [TokenFile(prefix) for prefix in prefixes]
        self._ends = list(itertools.accumulate(part.length for part in self.parts))
        self.length = self._ends[-1]
        self.files = {Path(f"{prefix}.bin").resolve() for prefix in prefixes} or {self.folder.resolve()}
        self.manifests = []
        for index, prefix in enumerate(map(Path, prefixes)):
            part = self.parts[index]
            if prefix.name == PREFIX and (manifest := TokenManifest.read(prefix.parent)):
                if manifest.tokens != part.length:
                    raise InputError(f"{prefix} has {part.length:,} tokens, but its manifest has {manifest.tokens:,}.")
                self.manifests.append(manifest)

    def read(self, start: int, stop: int) -> np.ndarray:
        index = bisect.bisect_right(self._ends, start)
        pieces = []
        while start < stop:
            part, end = self.parts[index], self._ends[index]
            first = end - part.length
            if part.length:
                pieces.append(part.read(start - first, min(stop, end) - first))
            start, index = end, index + 1
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    @functools.cached_property
    def _probe(self) -> np.ndarray:
        """Evenly spaced windows, the first and last among them: a bounded sample of any corpus."""
        size = min(_PROBE_TOKENS, self.length)
        starts = sorted({(self.length - size) * index // (_PROBES - 1) for index in range(_PROBES)})
        return np.concatenate([self.read(start, start + size) for start in starts]).astype("<i8")

    @property
    def fingerprint(self) -> str:
        """A digest that is the same for the same tokens, wherever they lie and however they are split into files."""
        return hashlib.sha256(str(self.length).encode() + self._probe.tobytes()).hexdigest()[:32]

    def check_vocabulary(self, vocab_size: int) -> None:
        for manifest in self.manifests:
            self.check_ids(np.array([manifest.largest_id]), vocab_size)
        self.check_ids(self._probe, vocab_size)

    def check_ids(self, ids: np.ndarray, vocab_size: int) -> None:
        smallest, largest = int(ids.min()), int(ids.max())
        if smallest < 0 or largest >= vocab_size:
            needed = self.manifests[0].vocab_size if self.manifests else "N"
            raise InputError(
                f"{self.name} holds the token id {smallest if smallest < 0 else largest}, but the model's vocabulary "
                f"has ids 0 to {vocab_size - 1}. Use the model's own tokenizer, or model.overrides.vocab_size={needed}."
            )


def _find_prefixes(path: Path) -> list[str]:
    if path.is_dir():
        listing = list_below(path)
        for folder in {file.parent for file in listing.hidden}:  # The writer's working files are hidden.
            if TokenWriter.left_unfinished(folder) and not TokenManifest.read(folder):
                raise InputError(f"{folder} is unfinished. Run its trainer prepare command again, or delete it.")
        halves = [file for file in listing.files if file.suffix in (".bin", ".idx")]
        if prefixes := sorted({str(file.with_suffix("")) for file in halves}):
            return prefixes
    elif Path(f"{path}.bin").exists() or Path(f"{path}.idx").exists():
        return [str(path)]
    elif not path.exists():
        raise InputError(f"The data {path} does not exist. In a container, is its folder mounted?")
    elif path.suffix in (".bin", ".idx"):
        return [str(path.with_suffix(""))]
    raise InputError(
        f"{path} holds no .bin/.idx token files. Make them from text with: "
        "trainer prepare INPUT --tokenizer TOKENIZER --out DIR"
    )
