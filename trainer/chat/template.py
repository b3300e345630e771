"""Chat templates: where one comes from, and how it is run. They get what transformers gives them, in a sandbox."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jinja2

from trainer.chat import sandbox
from trainer.chat.conversation import UnusableError
from trainer.errors import InputError
from trainer.storage import hub
from trainer.storage.textfile import read_json_object, read_text
from trainer.tokens.settings import SETTINGS_FILES, Settings, read_settings
from trainer.tokens.tokenizer import TOKENIZER_FILES, Tokenizer
from trainer.util.plural import count_of

# For a base model. It needs no token that the model has not seen in its pretraining.
_INSTRUCTION = """\
{{- bos_token if bos_token else '' -}}
{%- for message in messages -%}
    {%- if message.role == 'assistant' -%}
        {{- '### Answer\\n' + message.content + eos_token -}}
    {%- elif message.role in ('user', 'system') -%}
        {{- ('### Instruction\\n' if message.role == 'user' else '') + message.content + '\\n' -}}
    {%- else -%}
        {{- raise_exception('This template has no role ' + message.role) -}}
    {%- endif -%}
{%- endfor -%}
{{- '### Answer\\n' if add_generation_prompt else '' -}}
"""
BUILT_IN = {"instruction": _INSTRUCTION}

# The CPU time that one rendering may take. A published template needs about 0.00002 s for a message.
_LIMIT_S = 3.0
_LIMIT_PER_MESSAGE_S = 0.001

PlainMessage = dict[str, Any]  # As a template gets it.


def with_template(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """Gives a tokenizer a built-in template, the one in a file, or that of another model's folder or hub id."""
    template = BUILT_IN[name] if name in BUILT_IN else _read_template(name)
    if not template:
        raise InputError(f"--chat-template is {name}, which has no chat template.")
    return replace(tokenizer, settings=tokenizer.settings | {"chat_template": template})


def _read_template(name: str) -> Any:
    """Returns the template in a file, a folder or a repository of the hub. A config may have a list of named ones."""
    path = hub.locate("--chat-template", name, [TOKENIZER_FILES[1], *SETTINGS_FILES])
    if path.is_dir():
        return read_settings(path).get("chat_template")
    if path.suffix == ".json":
        return read_json_object(path).get("chat_template")
    return read_text(path)


class ChatTemplate:
    """A tokenizer's chat template, compiled so that it runs in a sandbox and within a time limit."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        settings = json.loads(tokenizer.files()[TOKENIZER_FILES[1]])  # As an export will have them.
        self._tokens = {
            key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)
        }
        self._tokens |= settings.get("extra_special_tokens", {})
        self._sources = _sources(settings, tokenizer.name)
        environment = sandbox.Sandbox()
        try:
            self._templates = {name: environment.load(text) for name, text in self._sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template has a mistake in line {error.lineno}: {error.message}") from error
        except (SyntaxError, ValueError, RecursionError) as error:  # Jinja leaves some mistakes to Python's compiler.
            raise InputError(f"The chat template cannot be compiled: {error}") from error

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def reads(self, name: str) -> bool:
        """Whether the template's source names a variable, or a key of a message."""
        return name in self._words

    @functools.cached_property
    def _words(self) -> set[str]:
        return {word for source in self._sources.values() for word in re.findall(r"\w+", source)}

    def render(
        self,
        messages: Sequence[PlainMessage],
        tools: Sequence[Any] = (),
        as_prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns the text of a conversation. With `as_prompt`, that ends where the model begins its next answer."""
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        given = {
            **self._tokens,
            "documents": None,
            **(variables or {}),
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": as_prompt,
        }
        limit_s = _LIMIT_S + _LIMIT_PER_MESSAGE_S * len(messages)
        try:
            return sandbox.render(template, given, limit_s)
        except sandbox.OutOfTimeError as error:  # This is no fault of one record: all others could take as long.
            conversation = count_of(len(messages), "message")
            raise InputError(
                f"The chat template does not end: it needs over {limit_s:.0f} s for {conversation}. "
                "Mend its loops, or name another with --chat-template."
            ) from error
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UnusableError(f"the chat template has refused it: {str(error).rstrip('.')}.") from error


def _sources(settings: Settings, name: str) -> dict[str, str]:
    """Returns the text of the `default` template, and that of the one for `tool_use` if the tokenizer has one."""
    found = settings.get("chat_template")
    if not found:
        raise InputError(
            f"{name} has no chat template, as is usual for a base model. Name one with --chat-template: "
            "instruction, a .jinja file, or a chat model."
        )
    if isinstance(found, str):
        return {"default": found}
    try:
        named = {each["name"]: each["template"] for each in found} if isinstance(found, list) else found
        sources = {"default": str(named["default"])}
        if "tool_use" in named:
            sources["tool_use"] = str(named["tool_use"])
        return sources
    except (KeyError, TypeError) as error:
        raise InputError(f"{name} has no default among its chat templates. Name one with --chat-template.") from error
