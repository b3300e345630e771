"""Takes documents out of records, and turns them into ids."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.chat.special_text import SpecialText
from trainer.errors import InputError
from trainer.prepare.inputs import Input
from trainer.prepare.kinds import KindFinder
from trainer.prepare.lookup import NoSuchFieldError, find_field, look_up
from trainer.prepare.options import Options
from trainer.prepare.readers import read_records
from trainer.prepare.readers.records import Passage, Record, is_too_long, too_long
from trainer.prepare.tally import Event
from trainer.storage.textfile import bad_character
from trainer.tokens.tokenizer import Tokenizer

_NO_IDS = np.empty(0, dtype=np.int32)


class Document(NamedTuple):
    """A passage, and what is to be reported of it."""

    passage: Passage
    field_names: tuple[str, ...] = ()  # All that its record has.
    event: Event | None = None
    typed_ends: Sequence[str] = ()  # The end tokens that stood after the text.


class DocumentReader:
    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        self._options = options
        self.text_key = options.text_key or "text"
        self._special = SpecialText(tokenizer)
        self._kinds = KindFinder(options, tokenizer)

    def read(self, source: Input) -> Iterator[Document | InputError]:
        """Yields a file's passages, and the error of each broken record."""
        has_special_tokens = False  # A long text file's first passage decides for all.
        for item in read_records(source, self._choose_columns, self._options.format_name):
            if isinstance(item, InputError):
                yield item
                continue
            passage = item if isinstance(item, Passage) else self._passage(item)
            if isinstance(passage, InputError):
                yield passage
                continue
            is_mapping = isinstance(item, Record) and isinstance(item.value, dict)
            field_names = (*item.value, *item.unread) if is_mapping else ()  # type: ignore[union-attr]
            if not self._special.token.search(passage.text):
                has_special_tokens = has_special_tokens and not passage.begins
                yield Document(passage, field_names)
                continue
            if passage.begins:
                has_special_tokens = self._options.special_tokens == "auto" and self._special.is_written_chat(
                    passage.text
                )
            yield self._with_spellings(passage, field_names, has_special_tokens)

    def _with_spellings(self, passage: Passage, field_names: tuple[str, ...], is_written_chat: bool) -> Document:
        """Decides about the special tokens that a passage spells."""
        mode = self._options.special_tokens
        if is_written_chat or mode == "tokens":
            event = Event.WRITTEN_CHAT if is_written_chat and passage.begins else None
            return Document(passage._replace(has_special_tokens=True), field_names, event)
        text = passage.text
        typed_ends: list[str] = []
        if passage.ends and mode == "auto":
            text, typed_ends = self._special.split_typed_end(text, self._special.end_tokens)
        event = Event.SPELLED_TOKEN if self._special.token.search(text) else None
        return Document(passage._replace(text=text), field_names, event, typed_ends)

    def _choose_columns(self, columns: Sequence[str], place: str) -> list[str]:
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
        for_chats = (
            "" if self._options.text_key else ", or a conversation's with --field prompt=NAME --field answer=NAME"
        )
        return InputError(f"{place}: {error} Name the text's field with --text-key{for_chats}.")


def is_empty(document: Document) -> bool:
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
        may_have_own = passage.has_special_tokens or document.typed_ends
        needs_begin = passage.begins and not (passage.has_special_tokens and np.array_equal(ids[:1], begin))
        needs_end = passage.ends and not (may_have_own and np.array_equal(ids[-1:], end))
        encoded.append(np.concatenate([begin if needs_begin else _NO_IDS, ids, end if needs_end else _NO_IDS]))
    return encoded


def _encode_texts(tokenizer: Tokenizer, documents: Sequence[Document]) -> Iterator[np.ndarray]:
    passages = [document.passage for document in documents]
    plain = _encode_in_context(tokenizer, [each for each in passages if not each.has_special_tokens], False)
    special = _encode_in_context(tokenizer, [each for each in passages if each.has_special_tokens], True)
    return (next(special if passage.has_special_tokens else plain) for passage in passages)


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
        else:
            yield tokenizer.encode([passage.text], with_special_tokens)[0]
