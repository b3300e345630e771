"""The tokenizer and the token ids with which a checkpoint goes out, through `export` or `generate`."""

import contextlib
from dataclasses import replace
from typing import Any

from tokenizers import processors

from trainer.chat.turn_ends import naming_turn_end, turn_end_id
from trainer.checkpoint.store import Checkpoint
from trainer.data.tokenizer_checks import belongs_to_weights
from trainer.errors import InputError
from trainer.tokens.comparison import find_difference
from trainer.tokens.document_tokens import added_around, decided
from trainer.tokens.generation import ID_KEYS, end_ids, read_generation_config, translate_ids
from trainer.tokens.settings import only_added_tokens_named
from trainer.tokens.tokenizer import DOUBT, ENDS_TURNS, Tokenizer, stored_tokenizer
from trainer.util import console


def exported_tokenizer(checkpoint: Checkpoint, asked_for: Tokenizer | None) -> Tokenizer | None:
    """Returns the tokenizer that was asked for, or else the run's own if it can belong to the weights."""
    tokenizer = _chosen_tokenizer(checkpoint, asked_for)
    if not tokenizer or tokenizer.settings.get(ENDS_TURNS):
        return tokenizer
    # Release 0.2.0 kept a turn's token only in the generation config, and so do some published models.
    stops = end_ids(read_generation_config(checkpoint.folder))
    unnamed_stops = set(stops) - set(_named_turn_end(tokenizer, stops))
    turn_end = turn_end_id(tokenizer) if unnamed_stops else None
    if turn_end is not None and turn_end in unnamed_stops:
        return naming_turn_end(tokenizer, turn_end)
    return tokenizer


def _chosen_tokenizer(checkpoint: Checkpoint, asked_for: Tokenizer | None) -> Tokenizer | None:
    try:
        own = stored_tokenizer(checkpoint.folder)
    except InputError as error:  # Release 0.1.0 stored whatever lay beside the data.
        console.warn(str(error))
        own = None
    if not (tokenizer := asked_for or own):
        console.warn("The run knows no tokenizer, so the export has none. --tokenizer adds one.")
        return None
    needed, vocab_size = tokenizer.needed_vocab_size, checkpoint.manifest.shape.vocab_size
    too_large = needed > vocab_size and f"it needs {needed:,} ids, and the model has {vocab_size:,}"
    if asked_for:
        if too_large:
            console.warn(f"The tokenizer that was asked for does not fit: {too_large}.")
        if own and belongs_to_weights(own, vocab_size):
            _warn_of_difference(asked_for, own)
        if not (own and own.end_token and own.encodes_like(asked_for)):
            return asked_for
        if "chat_template" in own.settings and "chat_template" not in asked_for.settings:
            asked_for = own
        return asked_for.with_document_ids(own.begin_id, own.end_id) if decided(own.settings) else asked_for
    if reason := too_large or tokenizer.settings.get(DOUBT):
        console.warn(f"The run's tokenizer is left out of the export, because {reason}. --tokenizer adds one.")
        return None
    return tokenizer.as_published()


def _warn_of_difference(asked_for: Tokenizer, own: Tokenizer) -> None:
    """It is no refusal, because a run on another tool's token files may have stored the wrong tokenizer."""
    difference = find_difference(asked_for, own, ids=[], are_examples=False)
    if difference:
        console.warn(f"The tokenizer that was asked for is not the one that the run has stored: {difference}.")


def for_prompts(tokenizer: Tokenizer, seq_len: int) -> Tokenizer:
    """Returns the tokenizer so that it begins a prompt as the documents began, and neither ends, cuts nor pads it."""
    engine = tokenizer.prompt_engine()
    begin = tokenizer.begin_token
    if tokenizer.end_token and added_around(engine) != ([begin] if begin else [], []):
        first = [{"id": "begin", "ids": [tokenizer.begin_id], "tokens": [begin]}] if begin else []
        prefix = "begin " * len(first)
        engine.post_processor = processors.TemplateProcessing(f"{prefix}$A", f"{prefix}$A {prefix}$B:1", first)
    settings = only_added_tokens_named(tokenizer.settings, engine)
    settings.pop(DOUBT, None)
    if isinstance(limit := settings.get("model_max_length"), int | float):
        settings["model_max_length"] = max(limit, seq_len)
    return replace(tokenizer, definition=engine.to_str(), settings=settings)


def token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the ids for config.json, and the generation config, which is empty if the model came with none.

    A pretrained model keeps its ids, and also stops where its new documents ended. In any other, the config's ids may
    be another tokenizer's.
    """
    manifest, generation = checkpoint.manifest, read_generation_config(checkpoint.folder)
    config, vocab_size = {key: manifest.model.get(key) for key in ID_KEYS}, manifest.shape.vocab_size
    new_ends = [tokenizer.end_id] if tokenizer and tokenizer.end_token else []
    # Release 0.1.0 kept no generation config.
    pretrained = generation or (manifest.config.get("model.init_from") and set(new_ends) & set(end_ids(config)))
    if tokenizer and new_ends:
        with contextlib.suppress(InputError):
            if (own := stored_tokenizer(checkpoint.folder)) and not own.encodes_like(tokenizer):
                config, generation = (translate_ids(ids, own.engine, tokenizer.engine) for ids in (config, generation))
        # The config's ids are those of the first weights, and a larger vocabulary may have given them to words.
        special = [*tokenizer.engine.get_added_tokens_decoder(), tokenizer.end_id]
        ends = [end for end in end_ids(config) if end in special + end_ids(generation)]
        config = {key: value if value in special else None for key, value in config.items()} | {"eos_token_id": ends}
        if not pretrained:
            config = dict.fromkeys(ID_KEYS) | {"bos_token_id": config["bos_token_id"]}
        if tokenizer.begin_id is not None:
            for ids in filter(None, (config, generation)):
                ids["bos_token_id"] = tokenizer.begin_id
    if tokenizer:
        new_ends += _named_turn_end(tokenizer, end_ids(generation))
    for ids in filter(None, (config, generation)):
        ends = [end for end in dict.fromkeys(end_ids(ids) + new_ends) if end < vocab_size]
        ids["eos_token_id"] = ends[0] if len(ends) == 1 else ends or None
        ids |= {key: None for key in ID_KEYS if isinstance(ids.get(key), int) and not 0 <= ids[key] < vocab_size}
    return config, generation


def _named_turn_end(tokenizer: Tokenizer, stops: list[int]) -> list[int]:
    """Returns the id of the tokenizer's `eos_token`, if the model stops there. config.json must list it too."""
    token = tokenizer.named_tokens["eos_token"]
    return [index for index in stops if token and tokenizer.engine.id_to_token(index) == token]
