"""Chat templates: where one comes from, and how it is run. They get what transformers gives them, in a sandbox."""

import datetime
import json
from dataclasses import replace
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from trainer.errors import InputError
from trainer.tokens.settings import SETTINGS_FILES, Settings, read_settings
from trainer.tokens.tokenizer import TOKENIZER_FILES, Tokenizer
from trainer.util import hub
from trainer.util.textfile import read_json_object, read_text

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


def with_template(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """Gives a tokenizer a built-in template, the one in a file, or that of another model's folder or hub id."""
    if name in BUILT_IN:
        template: Any = BUILT_IN[name]
    elif (path := hub.locate("--chat-template", name, [TOKENIZER_FILES[1], *SETTINGS_FILES])).is_dir():
        template = read_settings(path).get("chat_template")
    else:
        template = read_json_object(path).get("chat_template") if path.suffix == ".json" else read_text(path)
    if not template:
        raise InputError(f"--chat-template is {name}, which has no chat template.")
    return replace(tokenizer, settings=tokenizer.settings | {"chat_template": template})


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        settings = json.loads(tokenizer.files()[TOKENIZER_FILES[1]])  # As an export will have them.
        self._tokens = {
            key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)
        }
        self._tokens |= settings.get("extra_special_tokens", {})
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": datetime.datetime.now().strftime}
        sources = _sources(settings, tokenizer.name)
        try:
            self._templates = {name: sandbox.from_string(text) for name, text in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template has a mistake in line {error.lineno}: {error.message}") from error
        except (SyntaxError, RecursionError) as error:  # Jinja leaves some mistakes to Python's compiler.
            raise InputError(f"The chat template cannot be compiled: {error}") from error

    def render(self, messages: list[dict[str, Any]], tools: Any = None, prompts_answer: bool = False) -> str:
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompts_answer}
        try:
            return template.render(self._tokens | given)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template has refused it: {str(error).rstrip('.')}.") from error


def _sources(settings: Settings, name: str) -> dict[str, str]:
    if not (found := settings.get("chat_template")):
        raise InputError(
            f"{name} has no chat template, as is usual for a base model. Name one with --chat-template: "
            "instruction, a .jinja file, or a chat model."
        )
    try:
        named = {each["name"]: each["template"] for each in found} if isinstance(found, list) else found
        named = {"default": named} if isinstance(named, str) else named
        return {"default": str(named["default"])} | {key: str(named[key]) for key in named.keys() & {"tool_use"}}
    except (KeyError, TypeError) as error:
        raise InputError(f"{name} has no default among its chat templates. Name one with --chat-template.") from error


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark their answers with this tag. It does nothing, since answers are found in all alike."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would escape the text for HTML, and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
