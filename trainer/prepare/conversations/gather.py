"""Gathers a record's messages from the fields of its form. They are still mappings, as a file would hold them."""

from dataclasses import dataclass
from typing import Any

from trainer.chat.conversation import UnusableError
from trainer.prepare.conversations import forms
from trainer.prepare.conversations.fields import Fields
from trainer.prepare.conversations.forms import Form
from trainer.prepare.conversations.messages import holds_messages, stored_messages
from trainer.prepare.conversations.stored import is_blank
from trainer.prepare.conversations.values import as_structure

StoredMessages = list[dict[str, Any]]


@dataclass
class Gathered:
    context: StoredMessages  # These only lead up to the rest, so their answers are not learnt.
    rest: StoredMessages


def gather(fields: Fields, form: Form) -> Gathered:
    if form.messages and not form.answer:
        return Gathered([], _list_in(fields, form.messages, "messages"))
    prompt_name = str(form.messages or form.prompt)
    answer_name = str(form.answer)
    if not form.messages and not holds_messages(fields.get(prompt_name)):
        return Gathered([], _pair(fields, prompt_name, answer_name))

    # TRL's form. Its answers may repeat the prompt.
    context = _list_in(fields, prompt_name, "prompt")
    answers = _answers(fields, answer_name, may_be_encoded=True)
    repeats_prompt = len(answers) > len(context) and answers[: len(context)] == context
    return Gathered(context, answers[len(context) :] if repeats_prompt else answers)


def _list_in(fields: Fields, name: str, role: str) -> StoredMessages:
    value = fields.take(name, role)
    return [] if is_blank(value) else stored_messages(value, fields.stored_name(name))


def _answers(fields: Fields, name: str, may_be_encoded: bool) -> StoredMessages:
    """An answer's text may itself be a list of messages in JSON. It stays text, unless it `may_be_encoded`."""
    value = fields.get(name)
    if (may_be_encoded or not isinstance(value, str)) and holds_messages(value):
        return _list_in(fields, name, "answer")
    has_parts = isinstance(value, list) and all(isinstance(part, dict) for part in value)
    content = fields.take(name, "answer") if has_parts else fields.take_text(name, "answer")
    return [{"role": "assistant", "content": content}]


def _pair(fields: Fields, prompt_name: str, answer_name: str) -> StoredMessages:
    question = _question(fields, prompt_name)
    answers = _answers(fields, answer_name, may_be_encoded=answer_name == forms.named("answer"))
    repeats_question = any(question in (each.get("content"), each.get("value")) for each in answers[:-1])
    if repeats_question:
        return answers
    return [*_history(fields), {"role": "user", "content": question}, *answers]


def _question(fields: Fields, prompt_name: str) -> str:
    """Joins a prompt and its context, with an empty line between them."""
    prompt = fields.take_text(prompt_name, "prompt")
    usual_name = forms.plain_name(fields.stored_name(prompt_name))
    is_instruction = usual_name == "instruction"
    if fields.has(forms.named("context")):
        context_names: tuple[str, ...] = (forms.named("context"),)
    elif is_instruction:
        context_names = (*forms.CONTEXTS, "question")
    else:
        context_names = forms.CONTEXTS if usual_name in forms.PROMPTS else ()

    texts = [] if is_blank(prompt) else [prompt]
    for name in context_names:
        if name == prompt_name or is_blank(fields.get(name)):
            continue
        # A prompt is often the finished text, with the context in it. An instruction is not.
        if is_instruction or str(fields.get(name)) not in prompt:
            texts.append(fields.take_text(name, "context"))
    return "\n\n".join(texts)


def _history(fields: Fields) -> StoredMessages:
    """Reads the earlier questions and answers that LLaMA-Factory keeps beside Alpaca's fields."""
    if is_blank(fields.get(forms.HISTORY)):
        return []
    history = as_structure(fields.take(forms.HISTORY, "history"), "its history")
    if holds_messages(history):
        return stored_messages(history, forms.HISTORY)
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UnusableError("its history must be a list of pairs, each a question and its answer.")
    messages = []
    for question, answer in history:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages
