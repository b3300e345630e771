"""What `prepare` and `extend-tokenizer` are given: input files, and the flags that say how to read them."""

import argparse
import collections

from trainer.prepare.conversations.forms import plain_name
from trainer.prepare.files.file_names import format_of
from trainer.prepare.inputs import Input, find_inputs
from trainer.prepare.options import FieldNames, Options


def reading_options(flags: argparse.Namespace) -> Options:
    return Options(
        chat=flags.chat,
        text_key=flags.text_key,
        format_name=flags.format,
        field_names=FieldNames.parse(flags.field or []),
        ignored_fields=tuple(map(plain_name, flags.ignore_field or [])),
        skip_broken=flags.skip_broken,
        split_by=flags.split_by,
    )


def inputs_of(flags: argparse.Namespace) -> list[Input]:
    return find_inputs(flags.inputs, flags.out, split=flags.split, subset=flags.subset, format_name=flags.format)


def describe_inputs(inputs: list[Input], options: Options) -> str:
    formats = collections.Counter(options.format_name or format_of(item.name) for item in inputs)
    kinds = ", ".join(f"{count:,} {name}" for name, count in formats.items())
    megabytes = sum(item.size for item in inputs) / 1e6
    return f"Reading {megabytes:,.1f} MB. Files: {kinds}."
