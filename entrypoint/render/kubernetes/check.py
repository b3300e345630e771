"""Checks a value against its kind in the tables, and names the place of the first fault."""

from typing import Any, NoReturn

from entrypoint.render.kubernetes import fields
from entrypoint.render.kubernetes.formats import FORMATS
from entrypoint.render.kubernetes.rules import RULES
from trainer.errors import InputError, hint

_EMPTY_IS_A_VALUE = ("value", "fsGroupChangePolicy", "mountPropagation")


def check(value: Any, kind: str, place: str) -> None:
    """`place` is what the user knows the value as: a flag, or a path in the patch."""
    mapping = fields.MAP.fullmatch(kind)
    if kind in fields.objects():
        _check_object(value, kind, place)
    elif kind.startswith(fields.LIST):
        _check_list(value, kind.removeprefix(fields.LIST), place)
    elif mapping:
        _check_map(value, mapping["key"], mapping["value"], place)
    else:
        _check_scalar(value, kind, place)


def _check_object(value: Any, kind: str, place: str) -> None:
    if not isinstance(value, dict):
        _refuse(value, place, "a mapping")
    known = fields.objects()[kind]
    for key, item in value.items():
        if key not in known:
            raise InputError(f"{place}.{key} is no field in {fields.VERSIONS}.{hint(str(key), known)}")
        if not _is_unset(key, item, known[key]):
            check(item, known[key].removeprefix(fields.REQUIRED), f"{place}.{key}")
    for key, field_kind in known.items():
        is_missing = key not in value or value[key] == [] or _is_unset(key, value[key], field_kind)
        if is_missing and field_kind.startswith(fields.REQUIRED):
            raise InputError(f"{place} has no {key}, which Kubernetes requires.")
    if kind in RULES:
        for fault in RULES[kind](value):
            raise InputError(f"{place} would be refused: {fault}.")


def _is_unset(key: str, value: Any, kind: str) -> bool:
    """Kubernetes reads empty text as no value at all, in most fields."""
    kind = kind.removeprefix(fields.REQUIRED)
    is_text = kind in FORMATS or kind.startswith(fields.CHOICE)
    return value == "" and is_text and kind != "quantity" and key not in _EMPTY_IS_A_VALUE


def _check_list(value: Any, item_kind: str, place: str) -> None:
    if not isinstance(value, list):
        _refuse(value, place, "a list")
    for index, item in enumerate(value):
        name = item.get("name", index) if isinstance(item, dict) else index
        check(item, item_kind, f"{place}[{name}]")


def _check_map(value: Any, key_kind: str, item_kind: str, place: str) -> None:
    if not isinstance(value, dict):
        _refuse(value, place, "a mapping")
    for key, item in value.items():
        check(key, key_kind, f"A key of {place}")
        check(item, item_kind, f"{place}.{key}")


def _check_scalar(value: Any, kind: str, place: str) -> None:
    if kind == "port or name":
        kind = "port name" if isinstance(value, str) else "1 to 65535"
    bounds = fields.RANGE.fullmatch(kind)
    if bounds:
        if type(value) is not int:
            _refuse(value, place, "a whole number, with no quotes")
        if not int(bounds["lowest"]) <= value <= int(bounds["highest"]):
            _refuse(value, place, f"from {kind}")
    elif kind == "number":
        if type(value) not in (int, float):
            _refuse(value, place, "a number, with no quotes")
    elif kind == "boolean":
        if not isinstance(value, bool):
            _refuse(value, place, "true or false, with no quotes")
    elif not isinstance(value, str):
        _refuse(value, place, "text")
    elif kind.startswith(fields.CHOICE):
        choices = kind.removeprefix(fields.CHOICE).split(", ")
        if value not in choices:
            _refuse(value, place, kind)
    elif not FORMATS[kind].accepts(value):
        _refuse(value, place, FORMATS[kind].description)


def _refuse(value: Any, place: str, expected: str) -> NoReturn:
    found = repr(value)
    if isinstance(value, dict | list):  # What they hold may be a secret.
        found = "a mapping" if isinstance(value, dict) else "a list"
    raise InputError(f"{place} is {found}, but must be {expected}.")
