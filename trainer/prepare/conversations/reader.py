"""Makes one typed conversation of a record's fields."""

import collections
from dataclasses import dataclass, field
from typing import Any

from trainer.chat.conversation import Conversation, Message
from trainer.prepare.conversations import forms, marks
from trainer.prepare.conversations.fields import Fields
from trainer.prepare.conversations.forms import Form
from trainer.prepare.conversations.gather import Gathered, StoredMessages, gather
from trainer.prepare.conversations.learnt import choose_answers, why_left_out
from trainer.prepare.conversations.losses import refuse_losses
from trainer.prepare.conversations.messages import MessageReader, shows_merged_schema
from trainer.prepare.conversations.stored import is_blank, without_nulls
from trainer.prepare.conversations.tools import has_null_property, read_tools, without_meaningless_nulls
from trainer.prepare.conversations.values import as_objects, as_structure, as_text
from trainer.prepare.options import Options
from trainer.prepare.tally import Event


@dataclass
class ReadConversation:
    conversation: Conversation | None  # None if there is nothing to learn. The events say why.
    events: collections.Counter[str]
    other_keys: set[str] = field(default_factory=set)  # Of its messages.


def read_conversation(fields: Fields, form: Form, options: Options) -> ReadConversation:
    """Raises an UnusableError for a record that is broken, or that would lose something."""
    if _is_marked_bad(fields, form):
        return _left_out(Event.MARKED_RECORD)
    gathered = gather(fields, form)
    tools = _tools(fields)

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
    return ReadConversation(Conversation(messages, tools, _variables(fields)), events, reader.other_keys)


def _left_out(cause: Event) -> ReadConversation:
    return ReadConversation(None, collections.Counter([cause]))


def _is_marked_bad(fields: Fields, form: Form) -> bool:
    for name in forms.MARKS:
        if not fields.has(name):
            continue
        value = fields.get(name)
        flag = marks.as_flag(value)
        # In most sets, a label of 0 is a class. It is a mark only in TRL's form.
        is_number = str(value).strip().lower() not in ("true", "false")
        is_class = name == "label" and is_number and form.answer != "completion"
        if flag is None or is_class:
            continue
        fields.take(name, "mark")
        if not flag:
            return True
    return False


def _tools(fields: Fields) -> list[dict[str, Any]]:
    name = fields.first_filled([forms.named("tools"), *forms.TOOLS])
    return read_tools(fields.take(name, "tools"), f"its {fields.stored_name(name)}") if name else []


def _variables(fields: Fields) -> dict[str, Any]:
    if is_blank(fields.get(forms.VARIABLES)):
        return {}
    objects = as_objects(fields.take(forms.VARIABLES, "variables"), f"its {forms.VARIABLES}")
    return without_nulls(objects[0]) if objects else {}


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
    value = fields.take(name, "system")
    if isinstance(value, str) and value.startswith(('[{"text"', "[{'text'")):  # Bedrock's list, in a CSV cell.
        value = as_structure(value, what)
    others = messages[1:] if has_own else messages
    return [Message("system", as_text(value, what)), *others]
