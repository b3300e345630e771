"""Refuses a record whose answers depend on a field that would be ignored."""

from typing import Any

from trainer.chat.conversation import Message, UnusableError
from trainer.prepare.conversations import forms
from trainer.prepare.conversations.fields import Fields
from trainer.prepare.conversations.values import as_structure


def refuse_losses(fields: Fields, messages: list[Message]) -> None:
    # Beside a preference pair, the messages may be only its prompt.
    ends_with_answer = messages and messages[-1].role == "assistant"
    other_kind = None if ends_with_answer else fields.other_kind()
    if other_kind:
        raise other_kind

    media = fields.first_filled(forms.MEDIA)
    if media:
        raise UnusableError(
            f"it has a field {media}, and the model reads only text. To train without it, add --ignore-field {media}."
        )
    choices = fields.first_filled(forms.CHOICES)
    if choices and not _are_in_the_question(fields.get(choices), messages):
        raise UnusableError(
            f"its {choices} are not in its question. Write them into the question, or add --ignore-field {choices}."
        )


def _are_in_the_question(stored: Any, messages: list[Message]) -> bool:
    choices = as_structure(stored, "its list of choices")
    if isinstance(choices, dict):
        choices = choices.get("text") or list(choices.values())  # ARC has a list of texts, and one of labels.
    if not isinstance(choices, list):
        choices = [choices]
    questions = "".join(message.content for message in messages if message.role != "assistant")
    return all(str(choice).strip() in questions for choice in choices)
