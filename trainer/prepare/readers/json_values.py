"""JSON files, read one value at a time."""

import json
import re
from typing import IO

from trainer.errors import InputError
from trainer.prepare.readers.records import ChooseColumns, Record, Records, is_too_long, too_long
from trainer.storage.textfile import open_text

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]+")
_ARRAY = re.compile(r"\[(?![A-Z0-9])")  # Not a line of a log, such as [INFO].


def read_json(stream: IO[bytes], name: str, _: ChooseColumns) -> Records:
    """Reads JSON Lines, an array, or values that follow each other. People name all three .json or .jsonl."""
    # Python refuses very long numbers, and no conversation needs one.
    decode = json.JSONDecoder(parse_int=lambda digits: int(digits[:1000])).raw_decode
    file, text, at, line = open_text(stream), "", 0, 1  # `line` is that of text[at].
    first = True
    in_array = False
    held: list[Record | InputError] = []  # A line's values are held until all of it has proved to be JSON.
    while text := text or file.readline(2**20):
        if gap := _BETWEEN_VALUES.match(text, at):
            end = gap.end()
        elif (first and _ARRAY.match(text, at)) or (in_array and text[at] == "]"):
            first, in_array, end = False, first, at + 1
        else:
            first, place = False, f"{name}, line {line}"
            try:
                value, end = decode(text, at)
                held.append(Record(value, place))
            except (json.JSONDecodeError, RecursionError) as error:
                size, stuck = len(text) - at, getattr(error, "pos", at)
                # The value may only be incomplete. Doubling what is held keeps the retries linear.
                cut_short = stuck >= len(text) or (text[-1] != "\n" and text.find("\n", stuck) < 0)
                may_grow, ahead = cut_short and not is_too_long(size), size if text[-1] == "\n" else 0
                if may_grow and (more := file.read(ahead) + file.readline(max(size, 2**20))):
                    text, at = text[at:] + more, 0
                    continue
                invalid = InputError(f"{place}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')}).")
                problem = too_long(place) if is_too_long(size) else invalid
                held = [problem]
                if in_array or text.startswith(("{\n ", "{\n\t", '{\n"'), at):  # Where does the next record begin?
                    raise problem from error
                while (end := text.find("\n", at)) < 0:
                    text, at = file.readline(2**20) or "\n", 0
        if (gap and "\n" in gap[0]) or in_array or len(held) > 64:
            yield from held
            held = []
        line += text.count("\n", at, end)
        text, at = (text, end) if end < len(text) else ("", 0)
    yield from held
    if in_array:
        raise InputError(f"{name}, line {line}: the array has no closing bracket. Is the file cut short?")
