"""Prints token ids as text, with what counts in the loss marked."""

import itertools
import re
from collections.abc import Sequence

from trainer.tokens.tokenizer import Tokenizer

OPEN = "\u27e6"
CLOSE = "\u27e7"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these, and bad data is full of them.


def spelled(ids: Sequence[int], tokenizer: Tokenizer | None) -> str:
    """Returns the text of these ids, or the ids themselves if there is no tokenizer."""
    return tokenizer.engine.decode(ids, skip_special_tokens=False) if tokenizer else " ".join(map(str, ids))


def marked(ids: Sequence[int], counted: Sequence[bool], tokenizer: Tokenizer | None, is_packed: bool) -> str:
    """Returns a sample as it is printed. Unless all of it counts in the loss, brackets enclose what does."""
    if all(counted):
        return spelled(ids, tokenizer)
    end = len(ids)
    if is_packed:  # Padding is the id 0, and does not count.
        while end and ids[end - 1] == 0 and not counted[end - 1]:
            end -= 1
    separator = "" if tokenizer else " "
    text = separator.join(stretches(ids[:end], counted, tokenizer))
    if end < len(ids):
        text += f"\n({len(ids) - end:,} tokens of padding)"
    return text


def stretches(ids: Sequence[int], counted: Sequence[bool], tokenizer: Tokenizer | None) -> list[str]:
    """Returns the text of each run of ids. Brackets enclose those that count."""
    texts = []
    for counts, run in itertools.groupby(range(len(ids)), counted.__getitem__):
        text = spelled([ids[at] for at in run], tokenizer)
        texts.append(f"{OPEN}{text}{CLOSE}" if counts else text)
    return texts


def printable(text: str) -> str:
    """Writes control characters as escapes."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
