"""Prints token ids as text, with what counts in the loss marked."""

import itertools
import re
from collections.abc import Sequence

from trainer.tokens.tokenizer import Tokenizer

OPEN, CLOSE = "\u27e6", "\u27e7"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these, and bad data is full of them.


def spelled(ids: Sequence[int], tokenizer: Tokenizer | None) -> str:
    return tokenizer.engine.decode(ids, skip_special_tokens=False) if tokenizer else " ".join(map(str, ids))


def stretches(ids: Sequence[int], counted: Sequence[bool], tokenizer: Tokenizer | None) -> list[str]:
    """Returns the text of each run of ids. Brackets enclose those that count."""
    texts = []
    for counts, run in itertools.groupby(range(len(ids)), counted.__getitem__):
        text = spelled([ids[at] for at in run], tokenizer)
        texts.append(f"{OPEN}{text}{CLOSE}" if counts else text)
    return texts


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
