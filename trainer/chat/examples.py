"""Joins the turns of a conversation into as few examples as the rule allows.

An example can go on to the next answer if that answer's prompt begins with all that the example has so far. Where a
template rewrites earlier turns, as Qwen3's does by dropping their reasoning, a new example begins.
"""

import re
from dataclasses import dataclass, field, replace

from trainer.chat.conversation import Conversation, Message, UnusableError
from trainer.chat.habits import Habits
from trainer.chat.template import ChatTemplate
from trainer.chat.turns import NoPlaceError, Turns, first_answer

# Each prompt holds all earlier turns, so the prompts of a long conversation are checked in blocks of this many answers.
_ANSWERS_IN_A_BLOCK = 8
# Likewise, examples that repeat their earlier turns grow with the square of the length. This bounds one record's.
MAX_REPEATED = 2**26


@dataclass
class Reply:
    """Where the model writes, in characters of an example's text."""

    start: int
    stop: int
    end_token: str
    unlearnt: list[range] = field(default_factory=list)  # Parts that do not count, from `start`.

    def moved(self, shift: int) -> "Reply":
        return Reply(self.start + shift, self.stop + shift, self.end_token, self.unlearnt)


@dataclass
class Example:
    """The text of one example, and the places in it that the model learns to write."""

    text: str
    replies: list[Reply]


class ExampleMaker:
    """Makes the examples of a conversation under one template."""

    def __init__(self, template: ChatTemplate, habits: Habits, added_token: re.Pattern[str]) -> None:
        self._template = template
        self._habits = habits
        self._added_token = added_token

    def examples(self, conversation: Conversation) -> list[Example]:
        answers = _learnt(conversation)
        if len(answers) <= 2 * _ANSWERS_IN_A_BLOCK:
            return self._turn_by_turn(conversation)
        whole_text = self._turns(conversation).whole_text()
        replies = self._block_by_block(conversation, whole_text)
        if replies:
            return [Example(whole_text, replies)]
        if len(answers) * len(whole_text) // 2 > MAX_REPEATED:
            raise too_many_examples(len(answers))
        return self._turn_by_turn(conversation)

    def _turns(self, conversation: Conversation) -> Turns:
        return Turns(conversation, self._template, self._habits, self._added_token)

    def _turn_by_turn(self, conversation: Conversation) -> list[Example]:
        turns = self._turns(conversation)
        examples: list[Example] = []
        first_unchecked = 0
        for index in _learnt(conversation):
            turn = turns.turn(index, first_unchecked)
            first_unchecked = index + 1
            text = turn.prompt + turn.reply
            unlearnt = _unlearnt_parts(conversation.messages[index], turn.reply.removesuffix(turn.end_token))
            reply = Reply(len(turn.prompt), len(text), turn.end_token, unlearnt)
            if examples and turn.prompt.startswith(examples[-1].text):
                examples[-1].text = text
                examples[-1].replies.append(reply)
            else:
                examples.append(Example(text, [reply]))

        # The last example keeps what the template writes after it, so that its ids are those of transformers.
        is_at_the_end = first_unchecked == len(conversation.messages)
        whole_text = turn.rendered if is_at_the_end else turns.whole_text()
        if whole_text.startswith(examples[-1].text):
            examples[-1].text = whole_text
        return examples

    def _block_by_block(self, conversation: Conversation, whole_text: str) -> list[Reply]:
        """Returns the replies in the whole text, or none if the template rewrites earlier turns.

        Each block is tried as a short conversation: the opening messages, the last answer of the block before, and its
        own messages. It must make one example, and what that adds must stand at the next place in the whole text.
        """
        messages = conversation.messages
        answers = _learnt(conversation)
        opening = messages[: first_answer(conversation)]
        replies: list[Reply] = []
        for first in range(0, len(answers) - 1, _ANSWERS_IN_A_BLOCK):
            block = answers[first : first + _ANSWERS_IN_A_BLOCK + 1]
            start = block[0] if first else len(opening)
            short = replace(conversation, messages=opening + messages[start : block[-1] + 1])
            example = self._single_example(short)
            if example is None:
                return []
            known = example.replies[0].stop if first else 0  # Of the example's text.
            done = replies[-1].stop if first else 0  # Of the whole text.
            if not whole_text.startswith(example.text[known : example.replies[-1].stop], done):
                return []
            new_replies = example.replies[1:] if first else example.replies
            replies += [reply.moved(done - known) for reply in new_replies]
        return replies

    def _single_example(self, conversation: Conversation) -> Example | None:
        try:
            examples = self._turn_by_turn(conversation)
        except NoPlaceError:
            raise
        except UnusableError:
            return None  # The template may object only to the gap in the short conversation.
        return examples[0] if len(examples) == 1 else None


def too_many_examples(answers: int) -> UnusableError:
    return UnusableError(
        f"its {answers:,} answers need examples of their own, and each would repeat all earlier turns. "
        "Cut it into shorter conversations."
    )


def _learnt(conversation: Conversation) -> list[int]:
    return [index for index, message in enumerate(conversation.messages) if message.is_learnt]


def _unlearnt_parts(answer: Message, reply: str) -> list[range]:
    """Returns where the parts that are marked not to be learnt stand in a reply."""
    if not answer.parts:
        return []
    # A template may trim the content, and lay out its think block anew. So the stretches of text are found one by one.
    stretches = re.finditer(r"(?s)(?:(?!</?think>).)+|</?think>", answer.content)
    is_learnt = [part.is_learnt for part in answer.parts for _ in part.text]  # For each character of the content.
    unlearnt: list[range] = []
    end = len(reply)
    for stretch in reversed([each for each in stretches if each[0].strip()]):
        text = stretch[0] if stretch[0] in reply else stretch[0].strip()
        end = reply.rfind(text, 0, end)
        if end < 0:
            raise UnusableError(
                f"the chat template rewrites message {answer.number}, so its marked parts cannot be found."
            )
        first = stretch.start() + stretch[0].index(text)
        unlearnt += _runs_of_false(is_learnt[first : first + len(text)], end)
    return unlearnt


def _runs_of_false(flags: list[bool], offset: int) -> list[range]:
    runs = re.finditer(b"\x00+", bytes(flags))
    return [range(offset + run.start(), offset + run.end()) for run in runs]
