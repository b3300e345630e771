"""Reads the entries of `train.callbacks`. They have the form of LightningCLI's. Nothing here imports a callback."""

import contextlib
import inspect
import re
from typing import Any

from trainer.config.values import is_null, parse_yaml, read_mapping, read_value
from trainer.errors import InputError

CALLBACKS = "train.callbacks"
CLASS_PATH = "class_path"
INIT_ARGS = "init_args"
_IMPORT_PATH = re.compile(r"\w+([.:]\w+)+")
_EXAMPLE = f"{{{CLASS_PATH}: my_module.MyCallback, {INIT_ARGS}: {{every: 10}}}}"


def read_callbacks(label: str, value: Any) -> tuple[dict[str, Any], ...]:
    """Gives each entry a class path and its arguments. An entry may also be a class path alone."""
    if is_null(value):
        return ()
    if isinstance(value, str):
        value = parse_yaml(value, label)
    entries = value if isinstance(value, list) else [value]
    return tuple(_read_entry(f"Entry {number} of {label}", entry) for number, entry in enumerate(entries, 1))


def _read_entry(label: str, entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        entry = {CLASS_PATH: entry}
    path = entry.get(CLASS_PATH)
    is_import_path = isinstance(path, str) and _IMPORT_PATH.fullmatch(path)
    if not is_import_path or entry.keys() - {CLASS_PATH, INIT_ARGS}:
        raise InputError(f"{label} must be a class's import path, or have the form {_EXAMPLE}.")
    return {CLASS_PATH: path, INIT_ARGS: read_mapping(f"{INIT_ARGS} in {label}", entry.get(INIT_ARGS))}


def typed_argument(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Turns the config's text into numbers and booleans, unless the callback declares that parameter as text."""
    if parameter and (isinstance(parameter.default, str) or _is_text_annotation(parameter.annotation)):
        return value
    if isinstance(value, list):
        return [typed_argument(item, None) for item in value]
    if isinstance(value, dict):
        return {key: typed_argument(item, None) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    with contextlib.suppress(InputError):
        return read_value("", value, int if re.fullmatch(r"[+-]?[\d_]+", value) else float)
    return value


def _is_text_annotation(annotation: Any) -> bool:
    """Annotations are text themselves in a module that defers them."""
    return annotation in (str, str | None, "str", "str | None", "Optional[str]")
