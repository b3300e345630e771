"""The fields of Kubernetes' and KubeRay's objects, from the tables beside this file.

A table maps each object's fields to their kinds. A kind is one of these, after an optional `required`:

    Container                  an object of the tables
    list of KIND
    map of KIND to KIND
    one of Always, Never
    0 to 65535                 a whole number in that range
    boolean, number, port or name
    text, dns label, ...       text of a format in formats.py
"""

import functools
import re
from collections.abc import Sequence
from importlib import resources

import yaml

VERSIONS = "Kubernetes 1.34 or KubeRay 1.7"
REQUIRED = "required "
LIST = "list of "
CHOICE = "one of "
MAP = re.compile(r"map of (?P<key>.+?) to (?P<value>.+)")
RANGE = re.compile(r"(?P<lowest>-?\d+) to (?P<highest>\d+)")
_TABLES = ("core.yaml", "narrower.yaml", "kuberay.yaml")  # A later table's field replaces an earlier one's.


@functools.cache
def objects() -> dict[str, dict[str, str]]:
    """Returns the kind of each field of each object."""
    found: dict[str, dict[str, str]] = {}
    for table in _TABLES:
        text = resources.files(__package__).joinpath(table).read_text(encoding="utf-8")
        for name, fields in yaml.safe_load(text).items():
            found.setdefault(name, {}).update(fields)
    return found


def kind_at(root: str, keys: Sequence[str]) -> str | None:
    """Returns the kind of the value that the keys lead to, or of its items. None if there is no such field."""
    kind = root
    for key in keys:
        mapping = MAP.fullmatch(kind)
        if mapping:
            kind = mapping["value"]
        elif key in objects().get(kind, {}):
            kind = objects()[kind][key].removeprefix(REQUIRED).removeprefix(LIST)
        else:
            return None
    return kind
