"""The token that ends an answer. A chat template must write one, and the tokenizer must name it as its `eos_token`."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainer.chat.encoder import ChatEncoder
from trainer.chat.habits import ANSWER, QUESTION
from trainer.chat.template import PlainMessage
from trainer.errors import InputError
from trainer.tokens.tokenizer import ENDS_TURNS, Tokenizer

_NEXT_TURN = (QUESTION, ANSWER)

# It stands before a template, and so goes out with the export. llama.cpp's Jinja has no dict(), so the usual message
# does without it.
_ADD_END_TOKEN = """\
{% set with_ends = namespace(messages=[]) %}
{% for message in messages %}
    {% if message.role != 'assistant' or message.content is not string or message.tool_calls or HAS_ITS_END %}
        {% set with_ends.messages = with_ends.messages + [message] %}
    {% elif message | length == 2 %}
        {% set with_ends.messages = with_ends.messages + [{'role': 'assistant', 'content': message.content + eos_token}] %}
    {% else %}
        {% set with_ends.messages = with_ends.messages + [dict(message, content=message.content + eos_token)] %}
    {% endif %}
{% endfor %}
{% set messages = with_ends.messages %}
"""  # noqa: E501
_NO_END_IN_A_PROMPT = "{% if add_generation_prompt %}{% set eos_token = '' %}{% endif %}\n"


def with_ended_answers(tokenizer: Tokenizer) -> Tokenizer:
    """Makes the chat template write the end token after each answer, where it would write none, and not after a prompt.

    Without the first, the model cannot learn to stop. A template that was made only for training may do the second.
    """
    if turn_end_id(tokenizer) is None:
        preamble = _ADD_END_TOKEN.replace("HAS_ITS_END", "false")
    elif turn_end_id(tokenizer, followed_by=_NEXT_TURN) is None:  # The template ends only the whole conversation.
        preamble = _ADD_END_TOKEN.replace("HAS_ITS_END", "loop.last")
    else:
        preamble = ""
    ended = _with_preamble(tokenizer, preamble)
    if turn_end_id(ended) is None or turn_end_id(ended, followed_by=_NEXT_TURN) is None:
        return tokenizer
    if _prompt_leads_to_answer(ended):
        return ended
    with_open_prompts = _with_preamble(tokenizer, preamble + _NO_END_IN_A_PROMPT)
    return with_open_prompts if _prompt_leads_to_answer(with_open_prompts) else ended


def _with_preamble(tokenizer: Tokenizer, preamble: str) -> Tokenizer:
    return _with_each_template(tokenizer, lambda template: preamble + template) if preamble else tokenizer


def _prompt_leads_to_answer(tokenizer: Tokenizer) -> bool:
    template = ChatEncoder.of(tokenizer).template
    messages = [QUESTION, ANSWER, *_NEXT_TURN]
    try:
        return template.render(messages).startswith(template.render(messages[:-1], as_prompt=True))
    except InputError:
        return False


def turn_end_id(tokenizer: Tokenizer, followed_by: tuple[PlainMessage, ...] = ()) -> int | None:
    """Returns the token that the chat template writes after an answer, if there is a template and it writes one."""
    try:
        ending = ChatEncoder.of(tokenizer).habits.ending(followed_by)
    except InputError:
        return None
    return tokenizer.engine.token_to_id(ending.token) if ending else None


def trial_conversation(tokenizer: Tokenizer) -> str:
    """Returns the text of a short conversation, by which two templates can be compared."""
    try:
        return ChatEncoder.of(tokenizer).template.render([QUESTION, ANSWER, QUESTION, ANSWER])
    except InputError:
        return str(tokenizer.settings.get("chat_template"))


def naming_turn_end(tokenizer: Tokenizer, token_id: int) -> Tokenizer:
    """Makes a token the tokenizer's `eos_token`. vLLM stops there, and llama.cpp reads no other end token if it is set.

    A template that writes `eos_token` goes on writing the earlier one.
    """
    token = tokenizer.engine.id_to_token(token_id)
    earlier = tokenizer.named_tokens["eos_token"]
    if token is None or token == earlier:
        return tokenizer

    def pinned(template: str) -> str:
        if not earlier or "eos_token" not in template:
            return template
        return f"{{% set eos_token = {json.dumps(earlier, ensure_ascii=False)} %}}\n{template}"

    settings = _with_each_template(tokenizer, pinned).settings | {"eos_token": token, ENDS_TURNS: True}
    return replace(tokenizer, settings=settings)


def _with_each_template(tokenizer: Tokenizer, change: Callable[[str], str]) -> Tokenizer:
    """Changes the tokenizer's one template, or each of its named ones."""
    found: Any = tokenizer.settings.get("chat_template")
    changed: Any
    if not found:
        return tokenizer
    if isinstance(found, list):
        changed = [
            entry | {"template": change(str(entry.get("template")))} for entry in found if isinstance(entry, dict)
        ]
    elif isinstance(found, dict):
        changed = {name: change(str(template)) for name, template in found.items()}
    else:
        changed = change(str(found))
    return replace(tokenizer, settings=tokenizer.settings | {"chat_template": changed})
