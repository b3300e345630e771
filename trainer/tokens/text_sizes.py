"""How many bytes of text each token stands for. A loss in bits per byte can be compared across languages."""

import json
import re
from typing import Any

import numpy as np

from trainer.tokens.tokenizer import DOUBT, TOKENIZER_FILES, Tokenizer

_ONE_BYTE = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece spells a character that it lacks in such tokens.
SPACE_MARK = "\u2581"  # SentencePiece writes a space as this.


def is_byte_level(definition: dict[str, Any]) -> bool:
    """Whether the vocabulary of a tokenizer.json spells each byte as one character."""
    return '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["decoder"]])


def text_sizes(tokenizer: Tokenizer) -> np.ndarray:
    """Returns the bytes by id. A special token has none, and so has a last entry that stands for all larger ids."""
    engine = tokenizer.engine
    spells_bytes = is_byte_level(json.loads(tokenizer.definition))
    sizes = np.zeros(tokenizer.vocab_size + 1, dtype=np.int32)
    for token, index in engine.get_vocab(with_added_tokens=False).items():
        if spells_bytes:
            sizes[index] = len(token)
        elif _ONE_BYTE.fullmatch(token):
            sizes[index] = 1
        else:
            sizes[index] = len(token.replace(SPACE_MARK, " ").encode())
    for index, added in engine.get_added_tokens_decoder().items():
        sizes[index] = 0 if added.special else len(added.content.encode())
    return sizes


def text_sizes_in(files: dict[str, bytes]) -> np.ndarray | None:
    """Returns the sizes for the tokenizer among a checkpoint's files, if it has one that belongs to the weights."""
    definition, settings = (files.get(name) for name in TOKENIZER_FILES)
    if not definition or DOUBT in json.loads(settings or "{}"):
        return None
    return text_sizes(Tokenizer("the run's", definition.decode(), begin_token=None, end_token=""))
