"""Turns records into examples: ids, with the mask of those that count in the loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from trainer.chat.conversation import Conversation, UnusableError
from trainer.chat.encoder import ChatEncoder
from trainer.chat.token_mask import EncodedExample
from trainer.errors import InputError
from trainer.formats import arrow_masks
from trainer.prepare.conversations import forms
from trainer.prepare.conversations.fields import HOW_TO_NAME, Fields
from trainer.prepare.conversations.forms import plain_name
from trainer.prepare.conversations.reader import is_marked_not_to_learn, read_conversation
from trainer.prepare.conversations.tokenized import read_tokenized
from trainer.prepare.conversations.values import as_structure
from trainer.prepare.files.file_names import format_of
from trainer.prepare.groups import read_grouped_records
from trainer.prepare.inputs import Input
from trainer.prepare.lookup import NoSuchFieldError, find_field, listed
from trainer.prepare.options import Options
from trainer.prepare.readers.records import Passage, Record
from trainer.prepare.tally import Event, Tally
from trainer.tokens.tokenizer import Tokenizer


@dataclass
class Examples:
    """The examples of a chunk's records, and what is to be reported of those records."""

    encoded: list[EncodedExample] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)  # The place and the fault of each broken record.
    tally: Tally = field(default_factory=Tally)
    turn_end_id: int | None = None  # Examples that came as ids have none.


def read_conversation_records(source: Input, options: Options) -> Iterator[Record | InputError]:
    """Yields a file's records, and the error of each broken one."""
    if (options.format_name or format_of(source.name)) == "text":
        raise InputError(
            f"{source.name} is read as plain text, which has no conversations. Leave it out, or give --format."
        )
    items = read_grouped_records(source, lambda columns, place: _choose_columns(columns, place, options), options)
    return (item for item in items if not isinstance(item, Passage))


def check_template(tokenizer: Tokenizer, sample: Sequence[Record], options: Options) -> None:
    """Refuses a template that is missing or broken, unless the first records show that none is needed."""
    form = Fields(sample[0].value, Options(ignored_fields=options.ignored_fields)).form() if sample else None
    if not (form and form.ids):
        ChatEncoder.of(tokenizer).habits.ending()


def encode_examples(tokenizer: Tokenizer, records: Sequence[Record], options: Options) -> Examples:
    examples = Examples()
    for record in records:
        try:
            _add(record, tokenizer, options, examples)
        except UnusableError as error:
            examples.unusable.append(f"{record.place}: {error}")
        except RecursionError:
            examples.unusable.append(f"{record.place}: it is nested too deeply.")
    return examples


def texts_of_conversation(record: Record, options: Options) -> list[str]:
    """Returns what a record's messages say, with no template around it."""
    fields, form = _fields_and_form(record, options)
    if form.ids:
        raise UnusableError("it holds token ids, and no text.")
    if is_marked_not_to_learn(fields, form):
        return []
    conversation = read_conversation(fields, form, options).conversation
    messages = conversation.messages if conversation else []
    return [text for message in messages for text in (message.reasoning, message.content)]


def _fields_and_form(record: Record, options: Options) -> tuple[Fields, forms.Form]:
    fields = Fields(as_structure(record.value, "it"), options)
    form = fields.form()
    if form is None:
        raise fields.other_kind() or fields.no_form()
    return fields, form


def _add(record: Record, tokenizer: Tokenizer, options: Options, examples: Examples) -> None:
    """Adds a record's examples, and counts it. If the record cannot be used, nothing is added."""
    tally = examples.tally
    fields, form = _fields_and_form(record, options)
    if is_marked_not_to_learn(fields, form):
        tally.events[Event.MARKED_RECORD] += 1
        return
    if form.ids:
        examples.encoded.append(_read_ids(fields, tokenizer))
        tally.note_fields(fields.used(), [*fields.ignored(), *record.unread])
        return

    read = read_conversation(fields, form, options)
    if read.conversation:
        unread_keys = _add_conversation(read.conversation, tokenizer, options, examples)
        tally.note_fields(fields.used(), [*fields.ignored(), *record.unread, *unread_keys])
    if read.events:
        tally.events.update(read.events)


def _add_conversation(
    conversation: Conversation, tokenizer: Tokenizer, options: Options, examples: Examples
) -> list[str]:
    """Returns the keys of its messages that the template does not read."""
    encoder = ChatEncoder.of(tokenizer)
    rendered = encoder.render(conversation, options.special_tokens)
    encoded = encoder.encode(rendered)
    examples.encoded += encoded
    if examples.turn_end_id is None:
        examples.turn_end_id = _turn_end_id(tokenizer, encoded[-1])

    events = examples.tally.events
    if len(encoded) > 1:
        events[Event.SPLIT] += 1
    if rendered.was_written:
        events[Event.WRITTEN_CHAT] += 1
    if rendered.spells_special_tokens:
        events[Event.SPELLED_TOKEN] += 1
    other_keys = {key for message in conversation.messages for key in message.extras}
    return [f"{key} (in messages)" for key in sorted(other_keys) if not encoder.template.reads(key)]


def _read_ids(fields: Fields, tokenizer: Tokenizer) -> EncodedExample:
    filled = fields.filled()
    names = [name for name in filled if name in ("turns", "input_ids") or arrow_masks.may_mask(name)]
    example = read_tokenized({name: fields.take(name, "ids") for name in names})
    if example.ids.min() < 0 or example.ids.max() >= tokenizer.vocab_size:
        raise UnusableError(f"it has ids that {tokenizer.name} lacks.")
    return example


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
