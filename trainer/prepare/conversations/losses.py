"""Refuses a record whose answers depend on a field that would be ignored."""

from typing import Any

from trainer.chat.conversation import Message, UnusableError
from trainer.prepare.conversations import forms
from trainer.prepare.conversations.fields import Fields
from trainer.prepare.conversations.message_keys import CONTENT_KEYS
from trainer.prepare.conversations.message_lists import messages_in
from trainer.prepare.conversations.stored import decoded, is_blank


def refuse_losses(fields: Fields, messages: list[Message]) -> None:
    pair = fields.preference_pair()
    if pair and not _ends_with_the_better_answer(fields, pair[0], messages):
        raise fields.refusal_of_pair(pair)

    for name in filter(fields.has, forms.MEDIA):
        if not is_blank(_decoded_if_possible(fields.get(name))):
            raise UnusableError(
                f"it has a field {name}, and the model reads only text. To train without it, add --ignore-field {name}."
            )
    for name in filter(fields.has, forms.CHOICES):
        if not _are_in_the_question(fields.get(name), messages):
            raise UnusableError(
                f"its {name} are not in its question. Write them into the question, or add --ignore-field {name}."
            )


def _ends_with_the_better_answer(fields: Fields, chosen_name: str, messages: list[Message]) -> bool:
    """Beside a preference pair, the messages may be its prompt, or end with either of its answers."""
    if not messages or messages[-1].role != "assistant":
        return False
    if fields.has(forms.named("messages")) or fields.has(forms.named("answer")):
        return True  # The user has chosen.
    chosen = fields.get(chosen_name)
    chosen_messages = messages_in(chosen, chosen_name)
    texts = [chosen_messages[-1].get(key) for key in CONTENT_KEYS] if chosen_messages else [chosen]
    return messages[-1].content in texts


def _are_in_the_question(stored: Any, messages: list[Message]) -> bool:
    choices = _decoded_if_possible(stored)
    if isinstance(choices, dict):
        # ARC has a list of texts. Any other mapping holds choices if its values are texts, and else settings.
        choices = choices.get("text") or [value for value in choices.values() if isinstance(value, str)]
    if not isinstance(choices, list):
        choices = [] if is_blank(choices) else [choices]
    questions = "".join(message.content for message in messages if message.role != "assistant")
    return all(str(choice).strip() in questions for choice in choices)


def _decoded_if_possible(value: Any) -> Any:
    try:
        return decoded(value)
    except ValueError:
        return value
