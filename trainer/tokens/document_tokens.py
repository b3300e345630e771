"""Chooses the tokens that begin and end a plain document: those that the model saw in its pretraining."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from trainer.tokens.conversion import LLAMA3_BOS_EOS
from trainer.tokens.settings import Settings


class DocumentTokens(NamedTuple):
    """The tokens around a document. None means that there is no such token, or that none is known."""

    begin: str | None
    end: str | None


class AddedAround(NamedTuple):
    """The tokens that a tokenizer.json puts before a text, and after it."""

    before: list[str]
    after: list[str]


# In a tokenizer_config.json of ours, this key has the two tokens that the data was made with.
_RECORD_KEY = "document_tokens"
_RECORD_KEY_IN_0_1 = "marks_documents"  # Release 0.1.0 set this, and kept the two as bos_token and eos_token.
_GPT2_END = "<|endoftext|>"
# These are each family's names for them. A name counts only where the tokenizer's own files give no answer.
_USUAL = [
    DocumentTokens(LLAMA3_BOS_EOS[0], LLAMA3_BOS_EOS[1]),
    DocumentTokens("<s>", "</s>"),
    DocumentTokens("<bos>", "<eos>"),
    DocumentTokens("<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cend▁of▁sentence\uff5c>"),
    DocumentTokens(None, _GPT2_END),
]
_TURN = re.compile(r"im_(start|end)|eo[tm]_id|(\b|_)turn(\b|_)|<\|(end|eot)\|>", re.IGNORECASE)


def record(begin: str | None, end: str, settings: Settings) -> Settings:
    """Returns what to add to a tokenizer_config.json, so that `recorded_tokens` finds these tokens in it."""
    if not end:
        return {}
    return {_RECORD_KEY: {"begin": begin, "end": end, "while_eos_token_is": settings["eos_token"]}}


def recorded_tokens(settings: Settings) -> DocumentTokens | None:
    """Returns the tokens that a folder of ours has recorded, unless someone has given it another end token since."""
    recorded = settings.get(_RECORD_KEY)
    if recorded and recorded["while_eos_token_is"] == settings.get("eos_token"):
        return DocumentTokens(recorded["begin"], recorded["end"])
    if settings.get(_RECORD_KEY_IN_0_1):
        return DocumentTokens(settings.get("bos_token"), settings["eos_token"])
    return None


def added_around(engine: Tokenizer) -> AddedAround:
    """Finds out what the engine puts around a text."""
    placeholder = "\0"  # It stands for a text, since no word is in every vocabulary.
    text = engine.encode("", add_special_tokens=False)
    text.pad(1, pad_token=placeholder)
    tokens = engine.post_process(text).tokens
    place = tokens.index(placeholder)
    return AddedAround(before=tokens[:place], after=tokens[place + 1 :])


def choose(engine: Tokenizer, settings: Settings, models_end_ids: Sequence[int]) -> DocumentTokens:
    """Returns the begin and the end token. A chat model's config names those of a turn, which are passed over."""
    recorded = recorded_tokens(settings)
    if recorded:
        return recorded
    clues = _Clues(engine, settings)
    end = clues.end_token(models_end_ids)
    return DocumentTokens(clues.begin_token(end), end)


class _Clues:
    """What a tokenizer's files say of the tokens around a document."""

    def __init__(self, engine: Tokenizer, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings
        self._around = added_around(engine)
        self._template = str(settings.get("chat_template") or "")
        added = engine.get_added_tokens_decoder().values()
        self._added = {token.content for token in added}
        # A vocabulary may hold "</s>" as ordinary text, and Gemma's has it as an added HTML tag.
        self._usual = [pair for pair in _USUAL if all(token in self._added for token in pair if token)]
        special = {token.content for token in added if token.special}
        self._usual_special_ends = [pair.end for pair in self._usual if pair.end in special]

    def end_token(self, models_end_ids: Sequence[int]) -> str | None:
        models_ends = [token for token in map(self._engine.id_to_token, models_end_ids) if token in self._added]
        choices: list[str | None] = []
        if not self._eos_token_ends_turns():
            choices.append(self._settings.get("eos_token"))
            choices += self._around.after[-1:]
        choices += [end for end in self._usual_special_ends if end in models_ends]
        choices += self._usual_special_ends
        choices += [pair.end for pair in self._usual]
        choices.append(_GPT2_END)
        choices += models_ends
        return self._first_usable(choices)

    def begin_token(self, end: str | None) -> str | None:
        added_first = self._around.before[:1]
        if self._settings.get("add_bos_token") is False and not added_first:
            return None
        usual_begins = [pair.begin for pair in self._usual if pair.end == end]
        if "bos_token" not in self._settings:
            return self._first_usable([*added_first, *usual_begins])
        named = self._settings["bos_token"]
        if not named:
            return self._first_usable(added_first)
        if self._bos_token_begins_turns():
            return self._first_usable(usual_begins)
        return self._first_usable([named, *usual_begins])

    def _eos_token_ends_turns(self) -> bool:
        return bool(self._usual_special_ends) and self._is_templates_own("eos_token")

    def _bos_token_begins_turns(self) -> bool:
        if not (self._eos_token_ends_turns() and self._is_templates_own("bos_token")):
            return False
        token = self._settings["bos_token"]
        return token in self._template and token not in self._around.before

    def _is_templates_own(self, key: str) -> bool:
        """Whether the chat template writes the token that `key` names, and no family uses that token for documents."""
        token = self._settings.get(key)
        if not token or any(token in pair for pair in _USUAL):
            return False
        return token in self._template or key in self._template

    def _first_usable(self, choices: Iterable[str | None]) -> str | None:
        """Returns the first token that the vocabulary has, and whose name is not that of a turn's token."""
        for token in choices:
            if token and self._engine.token_to_id(token) is not None and not _TURN.search(token):
                return token
        return None
