"""Turns records into examples: ids, with the mask of those that count in the loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from trainer.chat.conversation import UnusableError
from trainer.chat.encoder import ChatEncoder, Rendered
from trainer.chat.token_mask import BATCH_CHARACTERS, EncodedExample
from trainer.errors import InputError
from trainer.prepare.conversations import forms
from trainer.prepare.conversations.fields import HOW_TO_NAME, Fields
from trainer.prepare.conversations.forms import plain_name
from trainer.prepare.conversations.reader import is_marked_not_to_learn, read_conversation
from trainer.prepare.conversations.tokenized import read_tokenized
from trainer.prepare.conversations.values import as_structure
from trainer.prepare.files.file_names import format_of
from trainer.prepare.formats import read_records
from trainer.prepare.formats.records import Passage, Record
from trainer.prepare.inputs import Input
from trainer.prepare.lookup import NoSuchFieldError, find_field, listed
from trainer.prepare.options import Options
from trainer.prepare.tally import Event, Tally
from trainer.tokens import arrow_masks
from trainer.tokens.tokenizer import Tokenizer


@dataclass
class Examples:
    encoded: list[EncodedExample] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)  # The place and the fault of each broken record.
    tally: Tally = field(default_factory=Tally)
    turn_end_id: int | None = None  # Examples that came as ids have none.


@dataclass
class _Pending:
    """A record that waits for the tokenizer, or for its turn."""

    place: str
    result: Rendered | EncodedExample | UnusableError


def read_conversation_records(source: Input, options: Options) -> Iterator[Record | InputError]:
    """Yields a file's records, and the error of each broken one."""
    if (options.format_name or format_of(source.name)) == "text":
        raise InputError(
            f"{source.name} is read as plain text, which has no conversations. Leave it out, or give --format."
        )
    items = read_records(source, lambda columns, place: _choose_columns(columns, place, options), options.format_name)
    return (item for item in items if not isinstance(item, Passage))


def check_template(tokenizer: Tokenizer, sample: Sequence[Record], options: Options) -> None:
    """Refuses a template that is missing or broken, unless the first records show that none is needed."""
    form = Fields(sample[0].value, Options(ignored_fields=options.ignored_fields)).form() if sample else None
    if not (form and form.ids):
        ChatEncoder.of(tokenizer).habits.ending()


def encode_examples(tokenizer: Tokenizer, records: Sequence[Record], options: Options) -> Examples:
    examples = Examples()
    batch: list[_Pending] = []
    characters = 0
    for record in records:
        try:
            result = _read(record, tokenizer, options, examples.tally)
        except UnusableError as error:
            result = error
        except RecursionError:
            result = UnusableError("it is nested too deeply.")
        if result is not None:
            batch.append(_Pending(record.place, result))
        if isinstance(result, Rendered):
            characters += result.characters
        if characters >= BATCH_CHARACTERS:
            _finish(batch, tokenizer, examples)
            batch = []
            characters = 0
    _finish(batch, tokenizer, examples)
    return examples


def _read(
    record: Record, tokenizer: Tokenizer, options: Options, tally: Tally
) -> Rendered | EncodedExample | UnusableError | None:
    """Returns None for a record with nothing to learn."""
    fields = Fields(as_structure(record.value, "it"), options)
    form = fields.form()
    if form is None:
        return fields.other_kind() or fields.no_form()
    if is_marked_not_to_learn(fields, form):
        tally.events[Event.MARKED_RECORD] += 1
        return None
    if form.ids:
        example = _read_ids(fields, tokenizer)
        tally.note_fields(fields.used(), [*fields.ignored(), *record.unread])
        return example

    read = read_conversation(fields, form, options)
    if read.conversation is None:
        tally.events.update(read.events)
        return None
    encoder = ChatEncoder.of(tokenizer)
    rendered = encoder.render(read.conversation, options.special_tokens)

    other_keys = {key for message in read.conversation.messages for key in message.extras}
    unread_keys = [f"{key} (in messages)" for key in sorted(other_keys) if not encoder.template.reads(key)]
    tally.note_fields(fields.used(), [*fields.ignored(), *record.unread, *unread_keys])
    if read.events:
        tally.events.update(read.events)
    if rendered.was_written:
        tally.events[Event.WRITTEN_CHAT] += 1
    if rendered.spells_special_tokens:
        tally.events[Event.SPELLED_TOKEN] += 1
    return rendered


def _read_ids(fields: Fields, tokenizer: Tokenizer) -> EncodedExample:
    filled = fields.filled()
    names = [name for name in filled if name in ("turns", "input_ids") or arrow_masks.may_mask(name)]
    example = read_tokenized({name: fields.take(name, "ids") for name in names})
    if example.ids.min() < 0 or example.ids.max() >= tokenizer.vocab_size:
        raise UnusableError(f"it has ids that {tokenizer.name} lacks.")
    return example


def _finish(batch: list[_Pending], tokenizer: Tokenizer, examples: Examples) -> None:
    """Tokenizes the conversations of a batch together, and adds all its results in their order."""
    rendered = [pending.result for pending in batch if isinstance(pending.result, Rendered)]
    encoded = iter(ChatEncoder.of(tokenizer).encode(rendered) if rendered else [])
    for pending in batch:
        result = next(encoded) if isinstance(pending.result, Rendered) else pending.result
        if isinstance(result, UnusableError):
            examples.unusable.append(f"{pending.place}: {result}")
        elif isinstance(result, EncodedExample):
            examples.encoded.append(result)
        else:
            examples.encoded += result
            if len(result) > 1:
                examples.tally.events[Event.SPLIT] += 1
            if examples.turn_end_id is None:
                examples.turn_end_id = _turn_end_id(tokenizer, result[-1])


def _turn_end_id(tokenizer: Tokenizer, example: EncodedExample) -> int:
    """Returns the token that ends a plain answer. A tool call may end with another."""
    ending = ChatEncoder.of(tokenizer).habits.last_ending
    return tokenizer.id_of(ending.token) if ending else int(example.ids[example.counted][-1])


def _choose_columns(columns: Sequence[str], place: str, options: Options) -> list[str]:
    named = options.field_names.by_role()
    try:
        chosen = [find_field(columns, key) for key in named.values()]
    except NoSuchFieldError as error:
        raise InputError(f"{place}: for --field, it {error}") from error
    for column in columns:
        name = plain_name(column)
        if (name in forms.KNOWN or arrow_masks.may_mask(name)) and name not in options.ignored_fields:
            chosen.append(column)

    names = set(map(plain_name, chosen))
    repeated = [name for name in sorted(names) if sum(plain_name(column) == name for column in columns) > 1]
    if repeated:
        raise InputError(f"{place}: two columns are called {repeated[0]}. Rename one of them.")
    has_form = any(forms.forms_within({*names, *map(forms.named, named)}, options.field_names))
    if not has_form and names.isdisjoint(forms.OF_OTHER_KINDS):
        raise InputError(
            f"{place}: no conversation in any known form. The columns are {listed(columns)}. {HOW_TO_NAME}"
        )
    return list(dict.fromkeys(chosen))
