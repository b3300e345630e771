"""Examples from a prompt that a chat template has already written. It must not be wrapped a second time."""

from dataclasses import replace

from trainer.chat.conversation import Conversation, Message, UnusableError
from trainer.chat.examples import Example, ExampleMaker, Reply
from trainer.chat.habits import QUESTION, Habits
from trainer.chat.quoting import Quoter, check_characters
from trainer.chat.special_text import SpecialText, split_typed_ends


class WrittenPrompts:
    """Recognizes a question that is already a whole prompt, and joins it with its answer."""

    def __init__(self, habits: Habits, special: SpecialText, example_maker: ExampleMaker) -> None:
        self._habits = habits
        self._special = special
        self._example_maker = example_maker

    def example(self, conversation: Conversation, quoter: Quoter) -> Example | None:
        """Returns None for a conversation that no template has written."""
        messages = conversation.messages
        question = next((message for message in messages if message.role == "user"), None)
        if question is None or not self._is_written(question.content):
            return None
        if len(messages) != 2 or conversation.tools:
            raise UnusableError(
                f"a chat template has already written message {question.number}, and the record has more than that "
                "and one answer. Leave the rest out with --ignore-field, or add --special-tokens text."
            )
        check_characters(question.content)
        prompt = self._with_begin_token(question.content.lstrip())
        if self._ends_as_our_prompt(prompt):
            return self._with_our_reply(prompt, conversation, quoter)
        return self._as_written(prompt, messages[1])

    def _is_written(self, text: str) -> bool:
        if not self._special.opens_as_chat(text):
            return False
        return self._ends_as_our_prompt(text) or self._special.is_written_chat(text)

    def _ends_as_our_prompt(self, text: str) -> bool:
        visible_end = self._habits.prompt_end.rstrip()
        return bool(visible_end) and text.rstrip().endswith(visible_end)

    def _with_begin_token(self, text: str) -> str:
        begin_token = self._special.begin_token
        template_writes_it = any(opening.startswith(begin_token) for opening in self._habits.openings)
        return begin_token + text.removeprefix(begin_token) if template_writes_it else text

    def _with_our_reply(self, prompt: str, conversation: Conversation, quoter: Quoter) -> Example:
        """The template's reply does not depend on the question, so any question gives it."""
        prompt_end = self._habits.prompt_end
        prompt = prompt.rstrip().removesuffix(prompt_end.rstrip()) + prompt_end
        messages = [Message("user", QUESTION["content"]), conversation.messages[1]]
        [example] = self._example_maker.examples(quoter.conversation(replace(conversation, messages=messages)))
        [reply] = example.replies
        return Example(prompt + example.text[reply.start :], [reply.moved(len(prompt) - reply.start)])

    def _as_written(self, prompt: str, answer: Message) -> Example:
        """For a prompt that ends in another way than ours, such as before the answer's header."""
        ending = self._habits.last_ending
        if answer.tool_calls or answer.reasoning or answer.parts or not ending:
            raise UnusableError("another template has written its prompt, and its answer is more than a plain text.")
        check_characters(answer.content)
        body, _ = split_typed_ends(answer.content, (*self._special.end_tokens, ending.token))
        text = prompt + body + ending.token
        return Example(text, [Reply(len(prompt), len(text), ending.token)])
