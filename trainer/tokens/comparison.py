"""Tells whether a model reads the ids of another tokenizer as that one means them.

It compares what the two do, since one tokenizer has many spellings: Meta's tokenizer.model and the tokenizer.json that
was made from it have different rules and merges in their files.
"""

from collections.abc import Iterator, Sequence

from trainer.tokens.settings import special_tokens
from trainer.tokens.tokenizer import Tokenizer, is_markup

# Tokenizers with one vocabulary differ in how they divide numbers, spaces, case and other scripts.
_TRIAL_LINES = [
    "In 2024, 1234567 people paid $3.50.",
    "Do this:\n\n1. Row",
    "a  b   c\t\td \n\n\n    e\r\n",
    "It's THEY'LL we've camelCase snake_case",
    "x=f(y[0]);// ...!?\n",
    "caf\N{LATIN SMALL LETTER E WITH ACUTE} cafe\N{COMBINING ACUTE ACCENT} \N{LATIN SMALL LIGATURE FI}n",
    "ภาษาไทย 中文 हिन्दी \N{SNAKE}",
]
_TRIAL_WORDS = 20_000
_WORDS_IN_A_PHRASE = 8


def find_difference(of_data: Tokenizer, of_model: Tokenizer, ids: Sequence[int], are_examples: bool) -> str | None:
    """Says how the data's tokenizer departs from the model's, or returns None if it equals or extends that one.

    `ids` are a sample of the data. A marker, such as a turn's token, counts only where the data or the model uses it.
    """
    if of_data.definition == of_model.definition:
        return None
    text = of_data.engine.decode(list(ids), skip_special_tokens=True)
    return (
        _lost_word(of_data, of_model)
        or _misplaced_token(of_data, of_model, set(ids))
        or _spelled_out_marker(of_data, of_model, text, are_examples)
        or _other_split(of_data, of_model, text)
    )


def _markers(tokenizer: Tokenizer) -> dict[str, int]:
    """Returns the special tokens, and the added ones such as <pad> that are special in all but their flag."""
    added = tokenizer.engine.get_added_tokens_decoder().items()
    return {token.content: index for index, token in added if token.special or is_markup(token.content)}


def _plain_words(tokenizer: Tokenizer) -> dict[str, int]:
    markers = _markers(tokenizer)
    return {word: index for word, index in tokenizer.words.items() if word not in markers}


def _markers_in_use(tokenizer: Tokenizer) -> dict[str, int]:
    """Returns the markers that have a role or stand in the chat template. The others are only reserved."""
    with_role = {tokenizer.begin_token, tokenizer.end_token}
    with_role.update(special_tokens(tokenizer.settings | {"additional_special_tokens": []}))
    template = str(tokenizer.settings.get("chat_template"))
    return {token: index for token, index in _markers(tokenizer).items() if token in with_role or token in template}


def _lost_word(of_data: Tokenizer, of_model: Tokenizer) -> str | None:
    """Finds the first word of the model's that the data's tokenizer lacks, or has at another id."""
    vocabulary = of_data.engine.get_vocab()
    lost = [(index, word) for word, index in _plain_words(of_model).items() if vocabulary.get(word) != index]
    if not lost:
        return None
    index, word = min(lost)
    return _describe_place(word, index, vocabulary.get(word))


def _misplaced_token(of_data: Tokenizer, of_model: Tokenizer, used_ids: set[int]) -> str | None:
    """Looks at the ids that the data can hold. New tokens may take new ids, and those that the model only reserves."""
    datas_vocab = of_data.engine.get_vocab()
    models_vocab = of_model.engine.get_vocab()
    used_markers = {token: index for token, index in _markers(of_data).items() if index in used_ids}
    tokens = _plain_words(of_data) | used_markers
    new = {token: index for token, index in tokens.items() if models_vocab.get(token) != index}
    if not new:
        return None
    # The export will have the data's tokenizer, so that one must have all that the model needs.
    moved = {token: models_vocab[token] for token in new if token in models_vocab}
    needed = _markers_in_use(of_model) | moved
    for token, index in sorted(needed.items(), key=lambda item: item[1]):
        if datas_vocab.get(token) != index:
            return _describe_place(token, index, datas_vocab.get(token))
    return None


def _describe_place(token: str, models_id: int, datas_id: int | None) -> str:
    if datas_id is None:
        return f"it lacks the model's token {token!r}"
    return f"it gives {token!r} the id {datas_id}, where the model has {models_id}"


def _spelled_out_marker(of_data: Tokenizer, of_model: Tokenizer, text: str, are_examples: bool) -> str | None:
    """Finds a marker of the model that the data holds as letters. In a document, a special one is meant to be so."""
    for token in _markers(of_model):
        matters = are_examples or token in of_model.words
        if matters and of_data.engine.token_to_id(token) is None and token in text:
            return f"it spells out {token!r}, which is one token for the model"
    return None


def _other_split(of_data: Tokenizer, of_model: Tokenizer, text: str) -> str | None:
    """Encodes short texts with both. Where the data's tokenizer needs none of its new tokens, they must agree."""
    if of_data.encodes_like(of_model):
        return None
    datas_vocab = of_data.engine.get_vocab()
    models_vocab = of_model.engine.get_vocab()
    new_ids = {index for token, index in datas_vocab.items() if models_vocab.get(token) != index}
    unshared_ids = {index for token, index in models_vocab.items() if datas_vocab.get(token) != index}
    for trial in _trial_texts(of_model, text):
        # The spellings of Llama 2's tokenizer disagree about a space that begins a text, and its models take either.
        # So no trial begins with one.
        datas_ids = _encode(of_data, f".{trial}")
        models_ids = _encode(of_model, f".{trial}")
        if datas_ids != models_ids and new_ids.isdisjoint(datas_ids) and unshared_ids.isdisjoint(models_ids):
            return f"it splits {trial[:60]!r} in another way"
    return None


def _trial_texts(of_model: Tokenizer, text: str) -> Iterator[str]:
    """Yields the fixed lines, a sample of the model's words, and the data's `text` in short phrases."""
    yield from _TRIAL_LINES
    word_ids = sorted(_plain_words(of_model).values(), reverse=True)
    stride = len(word_ids) // _TRIAL_WORDS + 1
    for index in word_ids[::stride]:
        yield of_model.engine.decode([index])
    words = text.split(" ")
    for start in range(0, len(words), _WORDS_IN_A_PHRASE):
        yield " ".join(words[start : start + _WORDS_IN_A_PHRASE])


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        return tokenizer.engine.encode(text, add_special_tokens=False).ids
    except Exception:  # A vocabulary with no unknown token refuses some texts, and the library raises nothing specific.
        return []
