"""Reads the field of `--split-by`. The records that have one value in that field are a group."""

import re
from collections.abc import Sequence

from trainer.errors import InputError
from trainer.formats.token_manifest import OUTPUT_FILES
from trainer.prepare.files.file_names import format_of
from trainer.prepare.inputs import Input
from trainer.prepare.lookup import NoSuchFieldError, find_field, look_up
from trainer.prepare.options import Options
from trainer.prepare.readers import read_records
from trainer.prepare.readers.records import ChooseColumns, Record, Records
from trainer.storage.textfile import bad_character

MOST_GROUPS = 2000  # The largest multilingual corpora have about this many languages.
_LONGEST_NAME_BYTES = 200
# These would lead out of the output, hide a folder, or break a line. % itself is here, so that no two values meet.
_UNSAFE_IN_A_NAME = re.compile(r"^\.|[/\\%\x00-\x1f\x7f]")


def read_grouped_records(source: Input, choose_columns: ChooseColumns, options: Options) -> Records:
    """Does what `read_records` does. With `--split-by`, each record also gets its group, or counts as broken."""
    key = options.split_by
    if not key:
        return read_records(source, choose_columns, options.format_name)
    if (options.format_name or format_of(source.name)) == "text":
        raise InputError(f"{source.name} is read as plain text, which has no field {key!r} for --split-by.")

    def with_group_column(columns: Sequence[str], place: str) -> list[str]:
        chosen = choose_columns(columns, place)
        try:
            return list(dict.fromkeys([*chosen, find_field(columns, key)]))
        except NoSuchFieldError as error:
            raise InputError(f"{place}: for --split-by, it {error}") from error

    items = read_records(source, with_group_column, options.format_name)
    return (_with_group(item, key) if isinstance(item, Record) else item for item in items)


def too_many_groups(key: str | None) -> InputError:
    return InputError(
        f"--split-by is {key}, and that field has over {MOST_GROUPS:,} values. Name a field such as the language."
    )


def _with_group(record: Record, key: str) -> Record | InputError:
    """A group is named like its folder."""
    try:
        value = look_up(record.value, key)
    except NoSuchFieldError as error:
        return InputError(f"{record.place}: for --split-by, it {error}")
    if isinstance(value, list | dict):
        return InputError(f"{record.place}: its {key} is a {type(value).__name__}, and --split-by needs one value.")
    text = "" if value is None else str(value).strip()
    if not text:
        return InputError(f"{record.place}: its {key} is empty, so --split-by has no source for it.")
    problem = bad_character(text)
    if problem:
        return InputError(f"{record.place}: in its {key}, {problem}")
    name = _UNSAFE_IN_A_NAME.sub(lambda match: f"%{ord(match[0]):02X}", text)
    if name in OUTPUT_FILES:  # The output folder would seem to have that file.
        name = name.replace(".", "%2E")
    if len(name.encode()) > _LONGEST_NAME_BYTES:
        return InputError(f"{record.place}: its {key} is too long for the name of a folder.")
    return record._replace(group=name)
