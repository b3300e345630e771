"""Takes documents out of records, and turns them into ids."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.chat.special_text import SpecialText
from trainer.errors import InputError
from trainer.prepare.groups import read_grouped_records
from trainer.prepare.inputs import Input
from trainer.prepare.kinds import KindFinder
from trainer.prepare.lookup import NoSuchFieldError, find_field, look_up
from trainer.prepare.options import Options
from trainer.prepare.readers.records import Passage, Record, is_too_long, too_long
from trainer.prepare.tally import Event
from trainer.storage.textfile import bad_character
from trainer.tokens.tokenizer import Tokenizer

_NO_IDS = np.empty(0, dtype=np.int32)


class Document(NamedTuple):
    """A passage, and what is to be reported of it."""

    passage: Passage
    field_names: tuple[str, ...] = ()  # These are all the fields that its record has.
    event: Event | None = None
    typed_ends: Sequence[str] = ()  # The end tokens that stood after the text.
    group: str | None = None  # With --split-by.


class DocumentReader:
    """Reads an input's records as documents, and decides whether the special tokens that they spell are tokens."""

    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        self._options = options
        self.text_key = options.text_key or "text"
        self._special = SpecialText(tokenizer)
        self._kinds = KindFinder(options, tokenizer)

    def read(self, source: Input) -> Iterator[Document | InputError]:
        """Yields a file's passages, and the error of each broken record."""
        is_written_chat = False  # A long text file's first passage decides for all.
        for item in read_grouped_records(source, self._choose_columns, self._options):
            passage = self._passage(item) if isinstance(item, Record) else item
            if isinstance(passage, InputError):
                yield passage
                continue
            document = Document(passage)
            if isinstance(item, Record):
                document = Document(passage, _field_names(item), group=item.group)
            spells_tokens = bool(self._special.token.search(passage.text))
            if passage.begins:
                is_written_chat = spells_tokens and self._is_written_chat(passage.text)
            yield self._with_spellings(document, is_written_chat) if spells_tokens else document

    def _is_written_chat(self, text: str) -> bool:
        """Whether the text is to be taken as a conversation that a chat template has already written."""
        return self._options.special_tokens == "auto" and self._special.is_written_chat(text)

    def _with_spellings(self, document: Document, is_written_chat: bool) -> Document:
        """Decides whether the special tokens that a passage spells become those tokens, or stay text."""
        passage = document.passage
        mode = self._options.special_tokens
        if is_written_chat or mode == "tokens":
            event = Event.WRITTEN_CHAT if is_written_chat and passage.begins else None
            return document._replace(passage=passage._replace(has_special_tokens=True), event=event)
        text = passage.text
        typed_ends: list[str] = []
        if passage.ends and mode == "auto":
            text, typed_ends = self._special.split_typed_end(text, self._special.end_tokens)
        event = Event.SPELLED_TOKEN if self._special.token.search(text) else None
        return document._replace(passage=passage._replace(text=text), event=event, typed_ends=typed_ends)

    def _choose_columns(self, columns: Sequence[str], place: str) -> list[str]:
        """Returns the text's column, and those that could show a row to be no document."""
        telling = self._kinds.telling_columns(columns)
        try:
            return list(dict.fromkeys([find_field(columns, self.text_key), *telling]))
        except NoSuchFieldError as error:
            if telling:
                return telling  # Its first row will say what the file is.
            raise self._no_text(place, error) from error

    def _passage(self, record: Record) -> Passage | InputError:
        """Takes the text out of a record. A null counts as an empty document, and those are reported."""
        text = record.value
        if isinstance(text, dict):
            self._kinds.refuse_unless_document(record)
            try:
                text = look_up(text, self.text_key)
            except NoSuchFieldError as error:
                return self._no_text(record.place, error)
        if text is None:
            return Passage("")
        if not isinstance(text, str):
            kind = type(text).__name__
            return InputError(f"{record.place}: the document is a {kind}, not text. Try --text-key outer.inner.")
        if is_too_long(len(text)):
            return too_long(record.place)
        problem = bad_character(text)
        return InputError(f"{record.place}: {problem}") if problem else Passage(text)

    def _no_text(self, place: str, error: NoSuchFieldError) -> InputError:
        fix = "Name the text's field with --text-key"
        if not self._options.text_key:
            fix += ", or a conversation's with --field prompt=NAME --field answer=NAME"
        return InputError(f"{place}: {error} {fix}.")


def _field_names(record: Record) -> tuple[str, ...]:
    if not isinstance(record.value, dict):
        return ()
    return (*record.value, *record.unread)


def is_empty(document: Document) -> bool:
    """Whether it is a whole document with no text."""
    passage = document.passage
    return not passage.text and passage.begins and passage.ends


def encode_documents(tokenizer: Tokenizer, documents: Sequence[Document]) -> list[np.ndarray]:
    """Returns each passage's ids, with a begin and an end token where its document begins and ends."""
    begin = _NO_IDS if tokenizer.begin_id is None else np.array([tokenizer.begin_id], dtype=np.int32)
    end = np.array([tokenizer.end_id], dtype=np.int32)
    encoded = []
    for document, ids in zip(documents, _encode_texts(tokenizer, documents), strict=True):
        passage = document.passage
        if document.typed_ends:
            ids = np.append(ids, [tokenizer.id_of(token) for token in document.typed_ends])
        # A text that spells its own begin or end token does not get a second one.
        has_own_begin = passage.has_special_tokens and np.array_equal(ids[:1], begin)
        may_have_own_end = passage.has_special_tokens or bool(document.typed_ends)
        has_own_end = may_have_own_end and np.array_equal(ids[-1:], end)
        before = begin if passage.begins and not has_own_begin else _NO_IDS
        after = end if passage.ends and not has_own_end else _NO_IDS
        encoded.append(np.concatenate([before, ids, after]))
    return encoded


def _encode_texts(tokenizer: Tokenizer, documents: Sequence[Document]) -> Iterator[np.ndarray]:
    """Yields each passage's ids in order. Passages with special tokens need another engine, so they are a batch too."""
    passages = [document.passage for document in documents]
    plain = [passage for passage in passages if not passage.has_special_tokens]
    special = [passage for passage in passages if passage.has_special_tokens]
    plain_ids = _encode_in_context(tokenizer, plain, with_special_tokens=False)
    special_ids = _encode_in_context(tokenizer, special, with_special_tokens=True)
    for passage in passages:
        yield next(special_ids if passage.has_special_tokens else plain_ids)


def _encode_in_context(
    tokenizer: Tokenizer, passages: list[Passage], with_special_tokens: bool
) -> Iterator[np.ndarray]:
    """Encodes each passage as it would be encoded inside its whole document.

    Llama 2's tokenizer puts a space before any text, so a later passage is given a line break to take that.
    """
    texts = [passage.text if passage.begins else f"\n{passage.text}" for passage in passages]
    line_break, *encoded = tokenizer.encode(["\n", *texts], with_special_tokens)
    for passage, ids in zip(passages, encoded, strict=True):
        if passage.begins:
            yield ids
        elif np.array_equal(ids[: len(line_break)], line_break):
            yield ids[len(line_break) :]
        else:  # The line break has merged with the text.
            yield tokenizer.encode([passage.text], with_special_tokens)[0]
