"""Reads a large count as people write it, such as `200B`."""

import re
from typing import Any, NewType

from trainer.errors import InputError

Count = NewType("Count", int)

_EXPONENTS = {"k": 3, "m": 6, "b": 9, "bn": 9, "g": 9, "t": 12}
_EXPONENTS |= {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_WITH_A_UNIT = re.compile(rf"(?P<number>\d+(_\d+)*(\.\d+)?|\.\d+) ?(?P<unit>{'|'.join(_EXPONENTS)})")
_IN_GROUPS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_WITH_A_POINT_FOR_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
COUNT_FORMS = "a whole number, such as 200B, 1.5T, 500M, 100k or 2e11"


def as_plain_number(name: str, value: Any) -> str:
    """Rewrites `200B` as `200e9`, and `200,000` as `200000`. Other text stays as it is, for the reader of numbers."""
    text = str(value).strip().lower()
    with_a_unit = _WITH_A_UNIT.fullmatch(text)
    if with_a_unit:
        return f"{with_a_unit['number']}e{_EXPONENTS[with_a_unit['unit']]}"
    if _IN_GROUPS.fullmatch(text):
        return text.replace(",", "")
    if "," in text or _WITH_A_POINT_FOR_THOUSANDS.fullmatch(text):
        raise InputError(
            f"{name} is {value!r}, in which a comma or a point could mark decimals or thousands. Write {COUNT_FORMS}."
        )
    return text
