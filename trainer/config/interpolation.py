"""What `${...}` may do. A config from someone else must not run a library's resolver, or copy a secret into a log."""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import grammar_parser

from trainer.config.sources import Setting
from trainer.config.values import looks_secret
from trainer.errors import InputError

_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*(\w+)\s*(,.*)?\}", re.DOTALL)


def check_resolvers(setting: Setting) -> None:
    """Refuses every resolver but oc.env. It uses OmegaConf's parser, since escapes can hide a call from a pattern."""
    for text in _texts(setting.value):
        for call in _resolver_calls(grammar_parser.parse(text)) if "${" in text else ():
            if not (variable := _VARIABLE.fullmatch(call)) or looks_secret(variable[1]):
                raise InputError(
                    f"{setting.key} (from {setting.source}) uses {call}. A value may refer to another key, "
                    "or with ${oc.env:NAME} to a variable that holds no secret."
                )


def escape(value: Any) -> Any:
    """Keeps a resolved value from being taken for an interpolation when it is read again."""
    if isinstance(value, list):
        return [escape(item) for item in value]
    if isinstance(value, dict):
        return {name: escape(item) for name, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _resolver_calls(node: Any) -> Iterator[str]:
    if isinstance(node, grammar_parser.OmegaConfGrammarParser.InterpolationResolverContext):
        yield node.getText()
    for child in getattr(node, "children", None) or []:
        yield from _resolver_calls(child)
