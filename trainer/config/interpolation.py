"""What `${...}` may do. A config from someone else must not run a library's resolver, or copy a secret into a log."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import grammar_parser

from trainer.config.sources import Setting
from trainer.config.values import MAX_DEPTH, MAX_REPEATS, looks_secret
from trainer.errors import InputError

_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*(\w+)\s*(,.*)?\}", re.DOTALL)
_REFERENCE = re.compile(r"\$\{\s*([\w.]+)\s*[}[]")


def check_resolvers(setting: Setting) -> None:
    """Refuses every resolver but oc.env. It uses OmegaConf's parser, since escapes can hide a call from a pattern."""
    for text in _texts(setting.value):
        if "${" not in text:
            continue
        if _nesting_depth(text) > MAX_DEPTH:
            raise InputError(f"{setting.key} (from {setting.source}) is nested more than {MAX_DEPTH} deep.")
        for call in _resolver_calls(grammar_parser.parse(text)):
            variable = _VARIABLE.fullmatch(call)
            if not variable or looks_secret(variable[1]):
                raise InputError(
                    f"{setting.key} (from {setting.source}) uses {call}. A value may refer to another key, "
                    "or with ${oc.env:NAME} to a variable that holds no secret."
                )


def _nesting_depth(text: str) -> int:
    brackets = re.findall(r"[][{}]", text)
    return max(itertools.accumulate(1 if bracket in "{[" else -1 for bracket in brackets))


def check_references(settings: Sequence[Setting]) -> None:
    """Refuses references that multiply: if each of 40 keys names the next one twice, the first has a trillion parts."""
    references = {setting.key: _references_in(setting.value) for setting in settings}
    targets = {
        key: [other for path in paths for other in references if _may_name(path, other)]
        for key, paths in references.items()
    }

    def follow(key: str, above: tuple[str, ...], budget: int) -> int:
        """Follows a key's references, at a cost of 1 each, and returns what is left of the budget."""
        for other in targets[key]:
            if other in above:  # OmegaConf refuses a cycle itself.
                continue
            budget = follow(other, (*above, other), budget - 1)
            if budget < 0:
                break
        return budget

    for setting in settings:
        if follow(setting.key, (setting.key,), MAX_REPEATS) < 0:
            raise InputError(f"{setting.key} (from {setting.source}) follows more than {MAX_REPEATS:,} references.")


def _references_in(value: Any) -> list[list[str]]:
    """Returns the path of each reference in a value, split at its dots."""
    paths = [path for text in _texts(value) for path in _REFERENCE.findall(text)]
    return [path.strip(".").split(".") for path in paths]


def _may_name(path: list[str], key: str) -> bool:
    """Whether a reference can lead to a key. It may be relative, or go on to an item of the key's list."""
    leaf = key.rpartition(".")[2]
    return any(path[end - 1] == leaf and ".".join(path[:end]) in key for end in range(1, len(path) + 1))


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
    elif isinstance(value, dict):
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def _resolver_calls(node: Any) -> Iterator[str]:
    if isinstance(node, grammar_parser.OmegaConfGrammarParser.InterpolationResolverContext):
        yield node.getText()
    for child in getattr(node, "children", None) or []:
        yield from _resolver_calls(child)
