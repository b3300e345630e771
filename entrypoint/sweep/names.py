"""Names a run of a sweep after its values."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from trainer.config.sources import OVERRIDES

_PLAIN = re.compile(r"[a-z0-9.-]{1,32}")  # In lower case, since some file systems ignore the case.
_LONGEST_HINT = 24
_LONGEST_NAME = 160


def run_name(values: Mapping[str, Any]) -> str:
    """Returns a name such as `optim.lr=0.001_run.seed=2`, which is safe as a folder, in S3 and in a shell.

    It depends on nothing but these values, so the run keeps its folder when the grid grows or its order changes.
    """
    parts = [f"{_safe(key.removeprefix(f'{OVERRIDES}.'))}={_label(values[key])}" for key in sorted(values)]
    name = "_".join(parts)
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}-{_digest(name)}"


def _label(value: Any) -> str:
    """Returns a plain value as it is. Any other gets a readable hint, and a digest that tells it from similar ones."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    numbers = value if isinstance(value, list) else [value]
    if numbers and all(isinstance(number, float) for number in numbers):
        text = "-".join(map(str, numbers)).replace("e+", "e")
    else:
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if _PLAIN.fullmatch(text):
        return text
    hint = _safe(text)[-_LONGEST_HINT:].strip("-.")  # The end of a path says most.
    return f"{hint}-{_digest(text)}".lstrip("-")


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
