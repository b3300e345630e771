"""The token that ends an answer. A chat template must write one, and the tokenizer must name it as its `eos_token`."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainer.errors import InputError
from trainer.tokens.chat import ChatEncoder, Conversation, Message
from trainer.tokens.tokenizer import ENDS_TURNS, Tokenizer

_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": "Which pier?"}
_ANSWER = {"role": "assistant", "content": "Pier six."}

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


def with_ended_answers(tokenizer: Tokenizer) -> Tokenizer:
    """Makes the chat template write the end token after each answer that it would end with no token.

    Without one, the model cannot learn to stop.
    """
    if turn_end_id(tokenizer) is None:
        has_its_end = "false"
    elif turn_end_id(tokenizer, followed_by=[_QUESTION, _ANSWER]) is None:
        has_its_end = "loop.last"  # The template ends only the whole conversation.
    else:
        return tokenizer
    preamble = _ADD_END_TOKEN.replace("HAS_ITS_END", has_its_end)
    ended = _with_each_template(tokenizer, lambda template: preamble + template)
    is_mended = turn_end_id(ended) is not None and turn_end_id(ended, followed_by=[_QUESTION, _ANSWER]) is not None
    return ended if is_mended else tokenizer


def turn_end_id(tokenizer: Tokenizer, followed_by: list[Message] | None = None) -> int | None:
    """Returns the token that the chat template writes after an answer, if there is a template and it writes one."""
    for opening in ([_QUESTION], [_SYSTEM, _QUESTION]):
        conversation = Conversation([*opening, _ANSWER, *(followed_by or [])], answers=[len(opening)])
        try:
            return ChatEncoder.of(tokenizer).render(conversation).turn_end_id
        except InputError:
            continue  # A template may insist on a system message.
    return None


def trial_conversation(tokenizer: Tokenizer) -> str:
    """Returns the text of a short conversation, by which two templates can be compared."""
    conversation = Conversation([_QUESTION, _ANSWER, _QUESTION, _ANSWER])
    try:
        return ChatEncoder.of(tokenizer).render(conversation).text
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
