"""What the readers of all formats give and take."""

from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from trainer.errors import InputError
from trainer.storage.textfile import open_text

MAX_DOCUMENT_CHARACTERS = 2**24


class Record(NamedTuple):
    """A JSON value, or a row of a table."""

    value: Any  # Usually a mapping of fields.
    place: str  # The file, and its line or row.
    unread: tuple[str, ...] = ()  # A table's columns that nobody has asked for.
    group: str | None = None  # With --split-by.


class Passage(NamedTuple):
    """A document, or a part of a long text file."""

    text: str
    begins: bool = True
    ends: bool = True
    has_special_tokens: bool = False  # Whether their spellings are those tokens, and not text.


Records = Iterator[Record | Passage | InputError]
# Takes a table's columns and its place, and returns those to read. It raises an InputError if none will do.
ChooseColumns = Callable[[Sequence[str], str], list[str]]


def too_long(place: str) -> InputError:
    return InputError(f"{place}: longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. Split it.")


def is_too_long(characters: int) -> bool:
    return characters > MAX_DOCUMENT_CHARACTERS


def numbered_lines(stream: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    file = open_text(stream)
    for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_CHARACTERS + 1), ""), 1):
        if is_too_long(len(line)):
            raise too_long(f"{name}, line {number}")
        yield number, line
