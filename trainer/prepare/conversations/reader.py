"""Makes one typed conversation of a record's fields."""

import collections
from dataclasses import dataclass
from typing import Any

from trainer.chat.conversation import Conversation, Message
from trainer.prepare.conversations import forms, marks
from trainer.prepare.conversations.fields import Fields
from trainer.prepare.conversations.forms import Form
from trainer.prepare.conversations.gather import Gathered, gather
from trainer.prepare.conversations.learnt import choose_answers, why_left_out
from trainer.prepare.conversations.losses import refuse_losses
from trainer.prepare.conversations.message_keys import TOOLS_KEYS
from trainer.prepare.conversations.message_lists import StoredMessages, shows_merged_schema
from trainer.prepare.conversations.messages import MessageReader
from trainer.prepare.conversations.stored import is_blank, without_nulls
from trainer.prepare.conversations.tools import has_null_property, read_tools, without_meaningless_nulls
from trainer.prepare.conversations.values import as_object, as_structure, as_text, with_parts_decoded
from trainer.prepare.options import Options
from trainer.prepare.tally import Event


@dataclass
class ReadConversation:
    """A record's conversation, and what is to be reported of it."""

    conversation: Conversation | None  # None if there is nothing to learn. The events say why.
    events: collections.Counter[str]


def read_conversation(fields: Fields, form: Form, options: Options) -> ReadConversation:
    """Raises an UnusableError for a record that is broken, or that would lose something."""
    gathered = gather(fields, form)
    tools = _tools(fields, gathered, options)

    # A null that a merged schema has added must go. Elsewhere it is a value, such as that of an argument.
    if shows_merged_schema(gathered.context + gathered.rest) or has_null_property(tools):
        gathered = Gathered(_without_added_nulls(gathered.context), _without_added_nulls(gathered.rest))
        tools = without_nulls(tools)
    elif tools:
        tools = without_meaningless_nulls(tools)

    reader = MessageReader(options.ignored_fields)
    for item in gathered.context:
        reader.add(item)
    for message in reader.messages:
        message.is_learnt = False
    first_of_rest = len(reader.messages)
    for item in gathered.rest:
        reader.add(item)
    marked = [each for each in reader.messages[first_of_rest:] if each.role == "assistant" and not each.is_learnt]

    messages = _with_system(fields, reader.messages)
    refuse_losses(fields, messages)
    _add_reasoning(fields, messages)
    events = choose_answers(messages)
    if marked:
        events[Event.MARKED_ANSWER] += len(marked)
    if not any(message.is_learnt for message in messages):
        return _left_out(why_left_out(events))
    return ReadConversation(Conversation(messages, tools, _variables(fields)), events)


def _left_out(cause: Event) -> ReadConversation:
    return ReadConversation(None, collections.Counter([cause]))


def is_marked_not_to_learn(fields: Fields, form: Form) -> bool:
    is_trls_form = bool(form.answer) and fields.own_name(str(form.answer)) == "completion"
    for name in filter(fields.has, marks.ON_A_RECORD):
        is_marked = marks.is_record_marked(name, fields.get(name), is_trls_form)
        if is_marked is not None:
            fields.take(name, "mark")
        if is_marked:
            return True
    return False


def _tools(fields: Fields, gathered: Gathered, options: Options) -> list[dict[str, Any]]:
    """Some sets keep the tools in the first message."""
    name = fields.first_filled([forms.named("tools"), *forms.TOOLS])
    if name:
        return read_tools(fields.take(name, "tools"), f"its {fields.stored_name(name)}")
    for first_message in (gathered.context or gathered.rest)[:1]:
        for key in TOOLS_KEYS:
            if key not in options.ignored_fields and not is_blank(first_message.get(key)):
                return read_tools(first_message[key], f"the {key} of message 1")
    return []


def _variables(fields: Fields) -> dict[str, Any]:
    if is_blank(fields.get(forms.VARIABLES)):
        return {}
    variables = as_object(fields.take(forms.VARIABLES, "variables"), f"its {forms.VARIABLES}")
    return {str(name): value for name, value in without_nulls(variables).items()}


def _without_added_nulls(items: StoredMessages) -> StoredMessages:
    """A null content stays, since it stands for an empty one."""
    return [{"content": None} | without_nulls(item) for item in items]


def _add_reasoning(fields: Fields, messages: list[Message]) -> None:
    name = forms.named("reasoning")
    if fields.has(name) and messages and messages[-1].role == "assistant":
        messages[-1].reasoning = fields.take_text(name, "reasoning")


def _with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    """A conversation's own system message wins, unless the user has named a field."""
    named = forms.named("system")
    name = fields.first_filled([named, *forms.SYSTEMS])
    has_own = bool(messages) and messages[0].role in ("system", "developer")
    if not name or (has_own and name != named):
        return messages
    what = f"its {fields.stored_name(name)}"
    value = with_parts_decoded(fields.take(name, "system"))
    if isinstance(value, str) and value.startswith(('[{"text"', "[{'text'")):  # Bedrock's list, in a CSV cell.
        value = as_structure(value, what)
    others = messages[1:] if has_own else messages
    return [Message("system", as_text(value, what)), *others]
