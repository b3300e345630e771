"""Gathers a record's messages from the fields of its form. They are still mappings, as a file would hold them."""

from dataclasses import dataclass

from trainer.chat.conversation import UnusableError
from trainer.prepare.conversations import forms
from trainer.prepare.conversations.fields import Fields
from trainer.prepare.conversations.forms import Form
from trainer.prepare.conversations.message_keys import role_of
from trainer.prepare.conversations.message_lists import StoredMessages, messages_in, stored_messages
from trainer.prepare.conversations.stored import is_blank
from trainer.prepare.conversations.values import as_structure, with_parts_decoded


@dataclass
class Gathered:
    """A record's messages, in two consecutive parts."""

    context: StoredMessages  # These only lead up to the rest, so their answers are not learnt.
    rest: StoredMessages


def gather(fields: Fields, form: Form) -> Gathered:
    if form.messages:
        context = _list_in(fields, form.messages, "messages")
        ends_with_question = bool(context) and role_of(context[-1]) == "user"
        answer_name = form.answer
        if not answer_name and ends_with_question:
            answer_name = fields.first_filled(forms.AFTER_MESSAGES)
        if not answer_name:
            return Gathered([], context)
    else:
        prompt_name = str(form.prompt)
        answer_name = str(form.answer)
        context = messages_in(fields.get(prompt_name), fields.stored_name(prompt_name))  # As in TRL's form.
        if not context:
            return Gathered([], _pair(fields, prompt_name, answer_name))
        fields.take(prompt_name, "prompt")

    answers = _stored_answers(fields, answer_name) or _plain_answer(fields, answer_name)
    repeats_prompt = len(answers) > len(context) and answers[: len(context)] == context
    return Gathered(context, answers[len(context) :] if repeats_prompt else answers)


def _list_in(fields: Fields, name: str, role: str) -> StoredMessages:
    value = fields.take(name, role)
    return [] if is_blank(value) else stored_messages(value, fields.stored_name(name))


def _stored_answers(fields: Fields, name: str) -> StoredMessages:
    return messages_in(fields.take(name, "answer"), fields.stored_name(name))


def _plain_answer(fields: Fields, name: str) -> StoredMessages:
    value = with_parts_decoded(fields.take(name, "answer"))
    has_parts = isinstance(value, list) and all(isinstance(part, dict) for part in value)
    return [{"role": "assistant", "content": value if has_parts else fields.take_text(name, "answer")}]


def _pair(fields: Fields, prompt_name: str, answer_name: str) -> StoredMessages:
    question = _question(fields, prompt_name)
    answers = _stored_answers(fields, answer_name)
    repeats_question = any(question in (each.get("content"), each.get("value")) for each in answers[:-1])
    if repeats_question:
        return answers
    # The model may be asked to write some other conversation as JSON, which then is the answer's text.
    is_text = not answers or (isinstance(fields.get(answer_name), str) and role_of(answers[0]) != "assistant")
    if is_text:
        answers = _plain_answer(fields, answer_name)
    return [*_history(fields), {"role": "user", "content": question}, *answers]


def _question(fields: Fields, prompt_name: str) -> str:
    """Joins a prompt and its context, with an empty line between them."""
    prompt = fields.take_text(prompt_name, "prompt")
    usual_name = fields.own_name(prompt_name)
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
        is_always_added = is_instruction and name != "question"
        if is_always_added or str(fields.get(name)) not in prompt:
            texts.append(fields.take_text(name, "context"))
    return "\n\n".join(texts)


def _history(fields: Fields) -> StoredMessages:
    """Reads the earlier questions and answers that LLaMA-Factory keeps beside Alpaca's fields."""
    if is_blank(fields.get(forms.HISTORY)):
        return []
    history = as_structure(fields.take(forms.HISTORY, "history"), "its history")
    messages = messages_in(history, forms.HISTORY)
    if messages:
        return messages
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UnusableError("its history must be a list of pairs, each a question and its answer.")
    for question, answer in history:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages
