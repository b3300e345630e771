"""JSON files, read one value at a time."""

import json
import re
from typing import IO, Any

from trainer.errors import InputError
from trainer.prepare.readers.records import ChooseColumns, Record, Records, is_too_long, too_long
from trainer.storage.textfile import open_text

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]+")
_ARRAY_START = re.compile(r"\[(?![A-Z0-9])")  # A line of a log, such as [INFO], begins no array.
_ARRAY_END = re.compile(r"\]")
_STARTS_OF_INDENTED_OBJECT = ("{\n ", "{\n\t", '{\n"')
_READ_CHARACTERS = 2**20
_MOST_VALUES_HELD = 64  # A file may have all of its values on one line, and memory must stay flat.
_MOST_DIGITS = 1000  # Python refuses very long numbers, and no conversation needs one.


def read_json(stream: IO[bytes], name: str, _: ChooseColumns) -> Records:
    """Reads JSON Lines, an array, or values that follow each other. People name all three .json or .jsonl."""
    cursor = _Cursor(open_text(stream))
    may_begin_array = True
    in_array = False
    held: list[Record | InputError] = []  # A line's values are held until all of it has proved to be JSON.
    while cursor.has_text():
        gap = cursor.take(_BETWEEN_VALUES)
        if gap:
            if "\n" in gap:
                yield from held
                held = []
            continue
        if may_begin_array:
            may_begin_array = False
            in_array = bool(cursor.take(_ARRAY_START))
            continue
        if in_array and cursor.take(_ARRAY_END):
            in_array = False
            continue

        place = f"{name}, line {cursor.line}"
        try:
            held.append(Record(cursor.take_value(), place))
        except (json.JSONDecodeError, RecursionError) as error:
            problem = _describe(error, place, cursor.characters_ahead)
            if in_array or cursor.is_at(_STARTS_OF_INDENTED_OBJECT):
                raise problem from error  # Nothing shows where the next record begins.
            held = [problem]
            cursor.skip_to_end_of_line()
        if in_array or len(held) > _MOST_VALUES_HELD:
            yield from held
            held = []
    yield from held
    if in_array:
        raise InputError(f"{name}, line {cursor.line}: the array has no closing bracket. Is the file cut short?")


def _describe(error: json.JSONDecodeError | RecursionError, place: str, characters: int) -> InputError:
    if is_too_long(characters):
        return too_long(place)
    reason = error.msg if isinstance(error, json.JSONDecodeError) else "nested too deeply"
    return InputError(f"{place}: not valid JSON ({reason}).")


class _Cursor:
    """A place in a text file. It holds the line at that place, or more lines where one value needs them."""

    def __init__(self, file: IO[str]) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._at = 0
        self._decode = json.JSONDecoder(parse_int=lambda digits: int(digits[:_MOST_DIGITS])).raw_decode

    @property
    def characters_ahead(self) -> int:
        """The characters that have been read from the file, and not yet taken."""
        return len(self._text) - self._at

    def has_text(self) -> bool:
        """Reads on if all that was read has been taken. Returns False at the end of the file."""
        if self._at == len(self._text):
            self._text = self._file.readline(_READ_CHARACTERS)
            self._at = 0
        return bool(self._text)

    def is_at(self, prefixes: tuple[str, ...]) -> bool:
        return self._text.startswith(prefixes, self._at)

    def take(self, pattern: re.Pattern[str]) -> str:
        """Moves past the text that the pattern matches here, and returns that text, which is empty for no match."""
        match = pattern.match(self._text, self._at)
        if not match:
            return ""
        self._move_to(match.end())
        return match[0]

    def take_value(self) -> Any:
        """Moves past the JSON value here, and returns it. If there is none, it stays and raises the decoder's error."""
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except (json.JSONDecodeError, RecursionError) as error:
                stuck_at = getattr(error, "pos", self._at)
                if not (self._may_be_incomplete(stuck_at) and self._read_more()):
                    raise
            else:
                self._move_to(end)
                return value

    def skip_to_end_of_line(self) -> None:
        while self._text.find("\n", self._at) < 0:
            self._text = self._file.readline(_READ_CHARACTERS) or "\n"  # The file's last line may have no line break.
            self._at = 0
        self._at = self._text.index("\n", self._at)

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _may_be_incomplete(self, stuck_at: int) -> bool:
        """Whether the decoder stopped at the end of the text, or in a line of which only a part has been read."""
        return stuck_at >= len(self._text) or self._text.find("\n", stuck_at) < 0

    def _read_more(self) -> bool:
        """Reads more of a value, unless it is already too long or the file has ended. Returns whether it did.

        Each read may double the text, so the time for all tries at decoding stays linear in the value's length.
        """
        size = self.characters_ahead
        if is_too_long(size):
            return False
        more = self._file.read(size) if self._text.endswith("\n") else ""
        more += self._file.readline(max(size, _READ_CHARACTERS))
        if not more:
            return False
        self._text = self._text[self._at :] + more
        self._at = 0
        return True
