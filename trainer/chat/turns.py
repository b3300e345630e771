"""Finds the prompt that one answer gets in use, and the reply that the model must then write."""

import functools
import os.path
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer.chat.conversation import Conversation, Message, ToolCall, UnusableError
from trainer.chat.habits import MARK, OTHER_MARK, Habits
from trainer.chat.reasoning import check_reasoning_kept, with_reasoning
from trainer.chat.template import ChatTemplate, PlainMessage

_ANOTHER_TEMPLATE = "Name a template that has, with --chat-template"
_NO_CHANCE_CHARACTERS = 24  # A text of this length is not in a prompt by chance.


class NoPlaceError(UnusableError):
    """The template leaves out something that the record holds."""


@dataclass
class Turn:
    """One answer, as the prompt that the model gets in use and the reply that it must write."""

    prompt: str
    reply: str  # Up to and including the token that ends the turn.
    end_token: str
    rendered: str  # The template's own text of the conversation up to here, which may differ from those two.


class Turns:
    """The turns of one conversation under one template."""

    def __init__(
        self, conversation: Conversation, template: ChatTemplate, habits: Habits, added_token: re.Pattern[str]
    ) -> None:
        self._conversation = conversation
        self._template = template
        self._habits = habits
        self._added_token = added_token
        self._plain = [habits.plain(message) for message in conversation.messages]

    def whole_text(self) -> str:
        return self._render(self._plain)

    def turn(self, index: int, first_unchecked: int) -> Turn:
        """Returns the turn of an answer. Refuses it if it, or a message from `first_unchecked` on, is left out."""
        answer = self._conversation.messages[index]
        prompt = self._render(self._plain[:index], as_prompt=True)
        self._check_prompt(prompt, range(first_unchecked, index))

        rendered = self._render(self._plain[: index + 1])
        written = rendered[len(prompt) :] if rendered.startswith(prompt) else self._written_apart(index)
        self._check_answer(written, rendered, index)

        body, end_token = self._split_at_turn_end(written, answer)
        reply = with_reasoning(body + end_token, prompt, answer, self._habits.knows_think_tags)
        check_reasoning_kept(reply, answer)
        return Turn(prompt, reply, end_token, rendered)

    def _render(self, messages: Sequence[PlainMessage], as_prompt: bool = False) -> str:
        return self._template.render(messages, self._conversation.tools, as_prompt, self._conversation.variables)

    def _written_apart(self, index: int) -> str:
        """Returns the template's text for an answer that it does not simply add to the prompt.

        Mistral's moves the system prompt once an answer follows, and DeepSeek's ends only a prompt with <think>. So a
        mark takes the place of the message before the answer, and the texts are compared from that mark on.
        """
        before = [*self._plain[: index - 1], self._plain[index - 1] | {"content": MARK}]
        stand_in = {"role": "assistant", "content": OTHER_MARK}
        prompt_end = _after_mark(self._render(before, as_prompt=True))
        with_stand_in = _after_mark(self._render([*before, stand_in]))
        with_answer = _after_mark(self._render([*before, self._plain[index]]))

        header = os.path.commonprefix([prompt_end, with_stand_in.partition(OTHER_MARK)[0]])  # noqa: RUF071
        header = self._without_broken_token(header, prompt_end)
        if OTHER_MARK not in with_stand_in or not with_answer.startswith(header):
            number = self._conversation.messages[index].number
            raise UnusableError(f"the chat template writes message {number} in a way that cannot follow its prompt.")
        return with_answer[len(header) :]

    def _without_broken_token(self, start: str, text: str) -> str:
        """Shortens the `start` of a text if it ends inside an added token. Unlike tokens often begin alike."""
        for token in self._added_token.finditer(text):
            if token.start() < len(start) < token.end():
                return start[: token.start()]
        return start

    def _split_at_turn_end(self, written: str, answer: Message) -> tuple[str, str]:
        """Returns what stands before the token that ends the turn, and that token."""
        ending = self._habits.last_ending
        if ending:
            written = written.removesuffix(ending.trailer)
            if written.endswith(ending.token):
                return written.removesuffix(ending.token), ending.token
        tokens = list(self._added_token.finditer(written))  # A tool call may end with another token.
        if not tokens or written[tokens[-1].end() :].strip():
            what = "the tool_calls of message" if answer.tool_calls else "message"
            raise UnusableError(
                f"the chat template ends {what} {answer.number} with no token, so the model would not learn to stop. "
                "Write {{ eos_token }} after each answer in the template."
            )
        return written[: tokens[-1].start()], tokens[-1][0]

    # Nothing may be lost. Text that is found as it stands has a place. A template may also rewrite text, as JSON for
    # instance. So whatever is not found gets a change, and has a place if the template's text changes with it.

    def _check_prompt(self, prompt: str, indices: range) -> None:
        for index in indices:
            message = self._conversation.messages[index]
            if message.tool_calls and not self._reaches_next_prompt(index, _with_other_call(message)):
                raise _no_place_for_calls(message)
            if message.role == "assistant" or _is_plainly_in(prompt, message):
                continue
            if not self._reaches_next_prompt(index, replace(message, content=message.content + MARK)):
                raise NoPlaceError(
                    f"the chat template has no place for message {message.number}, whose role is {message.role}. "
                    f"{_ANOTHER_TEMPLATE}."
                )
        if indices.start > 0:
            return
        if self._conversation.tools and not self._shows_tools(prompt, indices.stop):
            raise NoPlaceError(
                f"it has tools, and the chat template has no place for them. {_ANOTHER_TEMPLATE}, or leave their field "
                "out with --ignore-field."
            )
        for name, value in self._conversation.variables.items():
            holds_text = value and not isinstance(value, bool | int | float)
            if holds_text and not self._template.reads(name):
                raise NoPlaceError(
                    f"its chat_template_kwargs have {name}, and the chat template has no place for that. "
                    f"{_ANOTHER_TEMPLATE}, or add --ignore-field chat_template_kwargs."
                )

    def _reaches_next_prompt(self, index: int, changed: Message) -> bool:
        """Whether a change to a message shows in the first prompt after it. A later one may drop it, as in use.

        The turns between the opening and this message's own are left out, so that the check takes no longer late on.
        """
        messages = self._conversation.messages
        stop = next(later for later in range(index + 1, len(messages)) if messages[later].role == "assistant")
        earlier = range(index, self._first_answer - 1, -1)
        start = next((at for at in earlier if messages[at].role == "assistant"), 0)
        opening = self._plain[: self._first_answer] if start else []
        before = opening + self._plain[start:index]
        after = self._plain[index + 1 : stop]
        try:
            usual = self._render([*before, self._plain[index], *after], as_prompt=True)
            return usual != self._render([*before, self._habits.plain(changed), *after], as_prompt=True)
        except UnusableError:
            return True  # The template has taken the whole prompt, and objects only to the gap or to the change.

    @functools.cached_property
    def _first_answer(self) -> int:
        return first_answer(self._conversation)

    def _shows_tools(self, prompt: str, stop: int) -> bool:
        try:
            without = self._template.render(self._plain[:stop], (), True, self._conversation.variables)
        except UnusableError:
            return True  # The template insists on them.
        if without != prompt:
            return True
        # Some sets also describe their tools in the system message, and some templates take them from there.
        first = self._conversation.messages[0]
        described = first.content + str(first.extras) if first.role == "system" else ""
        names = [str(tool.get("function", tool).get("name")) for tool in self._conversation.tools]
        return all(name in described and name in prompt for name in names)

    def _check_answer(self, written: str, rendered: str, index: int) -> None:
        answer = self._conversation.messages[index]

        def has_no_effect(changed: Message) -> bool:
            return self._render([*self._plain[:index], self._habits.plain(changed)]) == rendered

        if answer.tool_calls and has_no_effect(_with_other_call(answer)):
            raise _no_place_for_calls(answer)
        is_found = answer.visible_text.strip() in written
        if not is_found and has_no_effect(replace(answer, content=answer.content + MARK)):
            beside = " beside tool_calls" if answer.tool_calls else ""
            raise NoPlaceError(
                f"message {answer.number} has text{beside}, and the chat template has no place for that. "
                f"{_ANOTHER_TEMPLATE}."
            )


def first_answer(conversation: Conversation) -> int:
    """Returns the index of the first answer that follows another message. The opening is all before it."""
    return next(index for index, message in enumerate(conversation.messages) if index and message.role == "assistant")


def _after_mark(text: str) -> str:
    return text.partition(MARK)[2]


def _is_plainly_in(prompt: str, message: Message) -> bool:
    """A short result, such as 3, may be there by chance. No template leaves out the user."""
    text = message.content.strip()
    return (message.role == "user" or not text or len(text) >= _NO_CHANCE_CHARACTERS) and text in prompt


def _with_other_call(message: Message) -> Message:
    """Changes the last call, since a template that writes only one writes the first."""
    *others, last = message.tool_calls
    function = last.fields["function"] | {"arguments": {"changed": MARK}}
    return replace(message, tool_calls=[*others, ToolCall(last.fields | {"function": function})])


def _no_place_for_calls(message: Message) -> NoPlaceError:
    which = "tool_calls" if len(message.tool_calls) == 1 else "several tool_calls"
    beside = " beside its text" if message.visible_text.strip() else ""
    return NoPlaceError(
        f"message {message.number} has {which}{beside}, and the chat template has no place for those. "
        f"{_ANOTHER_TEMPLATE}."
    )
