"""Checks a CreateTrainingJob request against botocore's model of the API.

botocore's own validator checks types, required keys and lower bounds. Only the service checks the rest.
"""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from trainer.errors import InputError, hint
from trainer.job.hardware import INSTANCE_TYPES
from trainer.util import console

# The patterns are Java's, and Python's `re` has no classes of Unicode. So both sides are reduced to ASCII.
_ASCII_CLASSES = {r"\p{L}": "a-zA-Z", r"\p{N}": "0-9", r"\p{Z}": " ", r"\p{Alnum}": "a-zA-Z0-9"}
_ASCII_STAND_INS = {"L": "a", "N": "0", "Z": " "}
_IN_WORDS = {
    "RoleArn": "be a role's ARN, such as arn:aws:iam::111122223333:role/training.",
    **dict.fromkeys(("TagKey", "TagValue"), "have only letters, digits, spaces and the signs @ _ . : / = + -"),
}
_FLAGS = {"RoleArn": "--role", "AlgorithmSpecification.TrainingImage": "--image"}


def check_request(job: dict[str, Any]) -> None:
    import botocore.session
    from botocore.validate import ParamValidator

    service = botocore.session.get_session().get_service_model("sagemaker")
    shape: Any = service.operation_model("CreateTrainingJob").input_shape
    faults = list(_faults(job, shape, ""))
    report = ParamValidator().validate(job, shape).generate_report()
    faults += [line for line in report.splitlines() if not line.startswith("Unknown parameter")]
    if faults:
        raise InputError(f"SageMaker would refuse the request, says botocore {botocore.__version__}. {faults[0]}")


def _faults(value: Any, shape: Any, place: str) -> Iterator[str]:
    """Yields what botocore's validator leaves out. It passes over a value of the wrong type, which that reports."""
    if shape.type_name == "structure" and isinstance(value, dict):
        yield from _faults_of_members(value, shape, place)
    elif shape.type_name == "list" and isinstance(value, list):
        yield from _too_large(len(value), shape, f"{place} has {len(value):,} items")
        for index, item in enumerate(value):
            yield from _faults(item, shape.member, f"{place}[{index}]")
    elif shape.type_name == "map" and isinstance(value, dict):
        yield from _too_large(len(value), shape, f"{place} has {len(value):,} keys")
        for key, item in value.items():
            yield from _faults(key, shape.key, f"A key of {place}")
            yield from _faults(item, shape.value, f"{place}.{key}")
    elif shape.type_name == "string" and isinstance(value, str):
        yield from _faults_of_text(value, shape, f"{place} ({_FLAGS[place]})" if place in _FLAGS else place)
    elif shape.type_name in ("integer", "long") and isinstance(value, bool):  # To Python, that is a number.
        yield f"{place} is {value}, but must be a whole number."
    elif shape.type_name in ("integer", "long") and isinstance(value, int):
        yield from _too_large(value, shape, f"{place} is {value:,}")


def _faults_of_members(members: dict[str, Any], shape: Any, place: str) -> Iterator[str]:
    for name, value in members.items():
        member_place = f"{place}.{name}".lstrip(".")
        if name in shape.members:
            yield from _faults(value, shape.members[name], member_place)
            continue
        known = {each.lower(): each for each in shape.members}
        meant = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.75)
        if meant:
            yield f"There is no key {member_place}. Did you mean {known[meant[0]]}?"
        else:
            console.warn(f"botocore knows no key {member_place}. The request works only if your AWS CLI is newer.")


def _faults_of_text(text: str, shape: Any, place: str) -> Iterator[str]:
    yield from _too_large(len(text), shape, f"{place} has {len(text):,} characters")
    is_known_instance = text.startswith("ml.") and text.removeprefix("ml.") in INSTANCE_TYPES  # botocore may be older.
    if shape.enum and text not in shape.enum and not is_known_instance:
        choices = f" Use one of {', '.join(shape.enum)}." if len(shape.enum) < 10 else hint(text, shape.enum)
        yield f"{place} cannot be {text!r}.{choices}"
    pattern = shape.metadata.get("pattern")
    if pattern == ".*" and "\n" in text:  # The text is not repeated, since it may be a secret.
        yield f"{place} has a line break."
    elif pattern and not _matches(pattern, text):
        yield f"{place} is {text!r}, but must {_describe_pattern(pattern, shape.name)}"


def _describe_pattern(pattern: str, shape_name: str) -> str:
    # The console would take an @ after a colon for the end of a password, and hide what lies between.
    return _IN_WORDS.get(shape_name) or "match " + pattern.replace("@", r"\x40")


def _too_large(size: int, shape: Any, finding: str) -> Iterator[str]:
    limit = shape.metadata.get("max")
    if limit is not None and size > limit:
        yield f"{finding}, and SageMaker takes {limit:,}."


def _matches(pattern: str, text: str) -> bool:
    if r"\p{L}" in pattern:
        text = "".join(map(_as_ascii, text))
    for unicode_class, ascii_class in _ASCII_CLASSES.items():
        pattern = pattern.replace(unicode_class, ascii_class)
    try:
        return bool(re.fullmatch(pattern, text, re.ASCII))
    except re.error:  # Only Java can read it.
        return True


def _as_ascii(character: str) -> str:
    category = unicodedata.category(character)[0]
    return character if character.isascii() else _ASCII_STAND_INS.get(category, character)
