"""A text file is one document. It is cut into passages, so that memory stays flat."""

from typing import IO

from trainer.errors import InputError
from trainer.prepare.readers.records import ChooseColumns, Passage, Records, numbered_lines
from trainer.storage.textfile import bad_character

_PASSAGE_CHARACTERS = 2**16


def read_plain_text(stream: IO[bytes], name: str, _: ChooseColumns) -> Records:
    """Each line counts as a record, so a broken line can be skipped."""
    lines: list[str] = []
    size = 0
    begins = True
    for number, line in numbered_lines(stream, name):
        problem = "a zero byte, which is not text." if "\0" in line else bad_character(line)
        if problem:
            yield InputError(f"{name}, line {number}: {problem}")
            continue
        if size >= _PASSAGE_CHARACTERS:
            # Llama's tokenizers join nothing across a lone line break between two visible characters.
            is_clean_break = lines[-1][-2:].strip() and not line[0].isspace()
            if is_clean_break or size >= 16 * _PASSAGE_CHARACTERS:
                yield Passage("".join(lines), begins, ends=False)
                lines = []
                size = 0
                begins = False
        lines.append(line)
        size += len(line)
    yield Passage("".join(lines), begins)
