"""Reads a value by its key's type. YAML's own guesses would make `3e-4` text, `0123` octal and `no` false."""

import itertools
import math
import operator
import re
import types
from collections.abc import Hashable, Mapping
from decimal import Decimal
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from trainer.config.counts import COUNT_FORMS, Count, as_plain_number
from trainer.config.moments import Moment, read_moment
from trainer.errors import InputError, hint

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
_NUMBER_FORMS = {int: "a whole number, such as 100 or 1e4", float: "a number, such as 0.5 or 3e-4", Count: COUNT_FORMS}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
MAX_DEPTH = 16  # Of a config's nesting.
MAX_REPEATS = 10_000  # Values that aliases or references may copy.


class TextLoader(yaml.SafeLoader):
    """Leaves every scalar but null as text, and refuses a repeated key."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        _check_aliases(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError) as error:
            problem = f"the value does not fit its tag !!{node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        for name, _ in pairs:
            if str(name.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name.value} is given twice", problem_mark=name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


def _check_aliases(root: yaml.Node) -> None:
    """Refuses aliases that contain themselves, or that multiply: nine lines of them can stand for a billion values."""
    seen = set()
    repeats = 0
    pending = [(root, 1)]
    while pending:
        node, depth = pending.pop()
        if id(node) in seen:
            repeats += 1
        seen.add(id(node))
        if depth > MAX_DEPTH or repeats > MAX_REPEATS:
            problem = f"its aliases nest more than {MAX_DEPTH} deep, or repeat more than {MAX_REPEATS:,} values"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if not isinstance(node, yaml.ScalarNode):
            children = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            pending += [(child, depth + 1) for child in children]


def parse_yaml(text: str, source: str, loader: type[TextLoader] = TextLoader) -> Any:
    """Parses YAML, and leaves its scalars as text. `source` is what an error calls the text."""
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{source}{line}: not valid YAML ({error.problem}).{advice}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The last two: an escape that is no character.
        raise InputError(f"{source}: not valid YAML ({error}).") from error


def read_value(name: str, value: Any, kind: Any, bounds: Mapping[str, float] | None = None) -> Any:
    """Converts `value` to `kind`. `name` is what an error calls it."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin in (Union, types.UnionType):
        return None if is_null(value) else read_value(name, value, arguments[0], bounds)
    if origin is tuple:
        return _read_list(name, value, arguments, bounds)
    if origin is Literal:
        choice = str(value).strip().lower()
        if choice not in arguments:
            raise InputError(f"{name} is {value!r}, not one of {', '.join(arguments)}.{hint(choice, arguments)}")
        return choice
    if origin is dict:
        return read_mapping(name, value)
    if kind is bool:
        word = str(value).strip().lower()
        if word not in _BOOLEANS:
            raise InputError(f"{name} is {value!r}, but must be true or false.")
        return _BOOLEANS[word]
    if kind is Moment:
        return read_moment(name, value)
    if kind is str:
        if value is None or isinstance(value, list | dict):
            raise InputError(f"{name} is {value!r}, but must be text.")
        return str(value)
    return _read_number(name, value, kind, bounds or {})


def read_mapping(name: str, value: Any) -> dict[str, Any]:
    if is_null(value):
        return {}
    mapping = parse_yaml(value, name) if isinstance(value, str) else value
    if not isinstance(mapping, dict):
        raise InputError(f"{name} is {value!r}, but must hold keys and values, as in {{key: value}}.")
    return mapping


def is_null(value: Any) -> bool:
    return value is None or value in ("", "~", "null", "Null", "NULL", "None")


def looks_secret(name: str) -> bool:
    return bool(re.search(r"token(?!iz|s)|secret|key|passw|credential", name, re.IGNORECASE))


def _read_list(name: str, value: Any, kinds: tuple[Any, ...], bounds: Mapping[str, float] | None) -> tuple[Any, ...]:
    items = value
    if is_null(value):
        items = []
    elif isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        items = parse_yaml(value, name)
    elif isinstance(value, str) and kinds[0] is not str:  # A comma in a path is part of the path.
        items = value.strip("()").split(",")
    elif not isinstance(value, list | tuple):
        items = [value]
    if kinds[-1] is not ... and len(items) != len(kinds):
        raise InputError(f"{name} is {value!r}, but must be a list of {len(kinds)} values.")
    return tuple(read_value(name, item, kinds[0], bounds) for item in items)


def _read_number(name: str, value: Any, kind: Any, bounds: Mapping[str, float]) -> int | float:
    text = as_plain_number(name, value) if kind is Count else str(value).strip()
    number = Decimal(text) if _NUMBER.fullmatch(text) else None
    is_whole = kind is not float
    if number is None or not math.isfinite(number) or (is_whole and number != number.to_integral_value()):
        raise InputError(f"{name} is {value!r}, but must be {_NUMBER_FORMS[kind]}.")
    for relation, limit in bounds.items():
        if not _BOUNDS[relation](number, limit):
            raise InputError(f"{name} is {text}, but must be {relation.replace('_', ' ')} {limit}.")
    if is_whole and abs(number) >= 2**63:
        raise InputError(f"{name} is {text}, but must be below {2**63}.")
    return int(number) if is_whole else float(number)
