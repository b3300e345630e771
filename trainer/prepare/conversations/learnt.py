"""Settles which answers of a conversation count in the loss."""

import collections

from trainer.chat.conversation import Message
from trainer.prepare.conversations.stored import is_blank
from trainer.prepare.tally import Event


def choose_answers(messages: list[Message]) -> collections.Counter[str]:
    """Clears `is_learnt` on each answer that cannot be learnt, and counts those by their cause."""
    causes = collections.Counter[str]()
    has_prompt = False
    for message in messages:
        if message.role != "assistant":
            has_prompt = has_prompt or not is_blank(message.content)
        elif message.is_learnt:
            cause = _cause(message, has_prompt)
            if cause:
                message.is_learnt = False
                causes[cause] += 1
    return causes


def why_left_out(causes: collections.Counter[str]) -> Event:
    """Returns the cause for a whole record, from those for its answers, if none of them is learnt."""
    if causes[Event.OPENING_ANSWER]:
        return Event.NO_QUESTION
    return Event.MARKED_RECORD if causes[Event.MARKED_ANSWER] else Event.NO_ANSWER


def _cause(answer: Message, has_prompt: bool) -> Event | None:
    if not answer.tool_calls:
        if is_blank(answer.content):
            return Event.EMPTY_ANSWER
        if answer.parts and not any(part.is_learnt and part.text.strip() for part in answer.parts):
            return Event.MARKED_ANSWER
    return None if has_prompt else Event.OPENING_ANSWER
