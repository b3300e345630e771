"""Tells conversations from documents, so that neither is ever read as the other."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from trainer.errors import InputError
from trainer.prepare.conversations import forms
from trainer.prepare.conversations.fields import Fields
from trainer.prepare.conversations.forms import plain_name
from trainer.prepare.conversations.stored import is_blank
from trainer.prepare.files.file_names import format_of
from trainer.prepare.inputs import Input
from trainer.prepare.options import FieldNames, Options
from trainer.prepare.readers import read_records
from trainer.prepare.readers.csv_rows import TitleError
from trainer.prepare.readers.records import Record
from trainer.tokens.tokenizer import Tokenizer

_RECORDS_SAMPLED = 100
_AS_DOCUMENTS = "To read each record's text as a document, add --text-key text."


def refuse_both_kinds(options: Options) -> None:
    if options.asks_for_conversations and options.text_key not in (None, "text"):
        raise InputError(
            "--text-key names a document's field, so it does not go with --chat, --chat-template or --field."
        )


def find_kind(inputs: Sequence[Input], tokenizer: Tokenizer, options: Options) -> tuple[bool, list[Record]]:
    """Returns whether to read the inputs as conversations, and the first records, by which that was judged."""
    kinds = KindFinder(replace(options, text_key=None), tokenizer)
    sample = kinds.sample(inputs)
    chat = options.asks_for_conversations or any(map(kinds.is_conversation, sample))
    return chat, sample


class KindFinder:
    """Judges by a record's fields whether it is a document or a conversation."""

    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        self._options = options
        self._has_template = bool(tokenizer.settings.get("chat_template"))

    def sample(self, inputs: Sequence[Input]) -> list[Record]:
        """Returns the first records of the first file that has any."""
        for source in inputs:
            if (self._options.format_name or format_of(source.name)) == "text":
                continue
            found: list[Record] = []
            items = read_records(source, self._sampled_columns, self._options.format_name)
            try:
                with contextlib.closing(items):  # type: ignore[type-var]
                    first_items = itertools.islice(items, _RECORDS_SAMPLED)
                    found.extend(item for item in first_items if isinstance(item, Record))
            except TitleError:
                raise
            except InputError:  # Reading it in earnest will say what is wrong.
                return found
            if found:
                return found
        return []

    def is_conversation(self, record: Record) -> bool:
        """A record with a text too is one only where a chat template can write it."""
        fields = Fields(record.value, self._options)
        form = fields.form()
        if form is None:
            return False
        if not _has_text_field(record):
            return True
        is_filled = not any(is_blank(fields.get(name)) for name in form.names)
        if is_blank(fields.get("text")):
            return is_filled
        return is_filled and self._has_template and not form.ids

    def refuse_unless_document(self, record: Record) -> None:
        """Refuses a record that is something else, unless --text-key has said what to take of it."""
        if self._options.text_key or not _may_be_no_document(tuple(record.value)):
            return
        if self.is_conversation(record):
            raise InputError(
                f"{record.place}: this is a conversation, but the first records are documents. Prepare the two kinds "
                f"apart, and mix them in data.path. {_AS_DOCUMENTS}"
            )
        other_kind = Fields(record.value, self._options).other_kind()
        if other_kind:
            fix = _AS_DOCUMENTS if _has_text_field(record) else ""
            raise InputError(f"{record.place}: {other_kind} {fix}".strip())

    def telling_columns(self, columns: Sequence[str]) -> list[str]:
        """Returns the columns that could show a row to be no document."""
        if self._options.text_key or not _may_be_no_document(tuple(columns)):
            return []
        return [column for column in columns if plain_name(column) in forms.KNOWN - set(forms.MEDIA)]

    def _sampled_columns(self, columns: Sequence[str], place: str) -> list[str]:
        chosen = [column for column in columns if plain_name(column) == "text"] + self.telling_columns(columns)
        if not chosen:
            raise InputError(f"{place}: no known columns.")
        return chosen


def _has_text_field(record: Record) -> bool:
    return any(plain_name(name) == "text" for name in record.value)


@functools.lru_cache(maxsize=256)  # Most records of a corpus have the same fields.
def _may_be_no_document(stored_names: Iterable[str]) -> bool:
    names = set(map(plain_name, stored_names))
    return any(forms.forms_within(names, FieldNames())) or not names.isdisjoint(forms.OF_OTHER_KINDS)
