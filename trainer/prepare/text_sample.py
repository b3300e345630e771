"""Draws an even sample of the inputs' text, in one pass and in bounded memory, for `extend-tokenizer`."""

import heapq
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trainer.chat.conversation import UnusableError
from trainer.errors import InputError
from trainer.prepare.documents import Document
from trainer.prepare.encode import broken_record, reader_for
from trainer.prepare.examples import texts_of_conversation
from trainer.prepare.groups import MOST_GROUPS, too_many_groups
from trainer.prepare.inputs import Input
from trainer.prepare.kinds import find_kind, refuse_both_kinds
from trainer.prepare.options import Options
from trainer.tokens.tokenizer import Tokenizer

_PIECE_CHARACTERS = 2**13  # A long document is drawn in pieces, so that it cannot fill the sample alone.
_BYTES_OF_ANY_PIECE = 64  # Even a short one takes memory.
_MEASURED_BYTES = 2 * 10**6  # Of each part of the report.
_MOST_FILES_LISTED = 50  # The report lists more files than this by their folders.


class _Drawn(NamedTuple):
    key: float
    text: str
    size: int


class Reservoir:
    """Keeps the texts with the highest random keys, as many as fit. So each text has the same chance."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._heap: list[_Drawn] = []
        self._held_bytes = 0
        self._highest_dropped_key = 0.0
        self.offered_bytes = 0

    def offer(self, text: str, key: float) -> None:
        size = len(text.encode())
        self.offered_bytes += size
        if key < self._highest_dropped_key:
            return
        heapq.heappush(self._heap, _Drawn(key, text, size + _BYTES_OF_ANY_PIECE))
        self._held_bytes += size + _BYTES_OF_ANY_PIECE
        self.limit_to(self._limit_bytes)

    def limit_to(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        while self._held_bytes > limit_bytes and len(self._heap) > 1:
            dropped = heapq.heappop(self._heap)
            self._held_bytes -= dropped.size
            self._highest_dropped_key = dropped.key

    @property
    def texts(self) -> list[str]:
        return [drawn.text for drawn in self._heap]


@dataclass
class TextSample:
    """The text to learn from, and a smaller sample of each file, folder or group to measure."""

    limit_bytes: int
    whole: Reservoir
    by_part: dict[str, Reservoir] = field(default_factory=dict)
    skipped_records: int = 0

    def add(self, part: str, text: str, key: float) -> None:
        if part not in self.by_part:
            self.by_part[part] = Reservoir(_MEASURED_BYTES)
            for reservoir in self.by_part.values():
                reservoir.limit_to(min(_MEASURED_BYTES, self.limit_bytes // len(self.by_part)))
        self.whole.offer(text, key)
        self.by_part[part].offer(text, key)


def sample_text(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    options: Options,
    limit_bytes: int,
    on_file: Callable[[int], None] = lambda _: None,
) -> TextSample:
    """Reads all inputs, since a corpus is often sorted by language or by site. The same inputs give the same sample."""
    options = _with_kind(inputs, tokenizer, options)
    read = reader_for(options, tokenizer)
    sample = TextSample(limit_bytes, Reservoir(limit_bytes))
    keys = random.Random(0)

    def skip(report: str) -> None:
        if not options.skip_broken:
            raise broken_record(report)
        sample.skipped_records += 1

    for index, source in enumerate(inputs):
        on_file(index)
        folder = source.name.rpartition("/")[0] or "."
        place = source.name if len(inputs) <= _MOST_FILES_LISTED else folder
        for item in read(source):
            if isinstance(item, InputError):
                skip(str(item))
                continue
            if isinstance(item, Document):
                texts = [item.passage.text]
            else:
                try:
                    texts = texts_of_conversation(item, options)
                except UnusableError as error:
                    skip(f"{item.place}: {error}")
                    continue
            for piece in _pieces(texts):
                sample.add(item.group or place, piece, keys.random())
            if options.split_by and len(sample.by_part) > MOST_GROUPS:
                raise too_many_groups(options.split_by)
    return sample


def _with_kind(inputs: Sequence[Input], tokenizer: Tokenizer, options: Options) -> Options:
    """Decides `chat` as `prepare` does. Only the messages' text is needed here, so a base model needs no template."""
    refuse_both_kinds(options)
    if options.asks_for_documents:
        return options
    chat, _ = find_kind(inputs, tokenizer, options)
    return replace(options, chat=chat)


def _pieces(texts: Sequence[str]) -> Iterator[str]:
    """Cuts long texts before a space where they have one, so that words stay whole."""
    for text in texts:
        start = 0
        while start < len(text):
            stop = start + _PIECE_CHARACTERS
            last_space = text.rfind(" ", start + 1, stop)
            if stop < len(text) and last_space != -1:
                stop = last_space
            yield text[start:stop]
            start = stop
