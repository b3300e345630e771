"""The begin, end and padding ids in the config.json and the generation config of an export."""

from dataclasses import dataclass
from typing import Any

from trainer.checkpoint.store import Checkpoint
from trainer.errors import InputError
from trainer.tokens.generation import ID_KEYS, end_ids, read_generation_config, translate_ids
from trainer.tokens.tokenizer import Tokenizer, stored_tokenizer


@dataclass(frozen=True, kw_only=True)
class TokenIds:
    """What an export's two configs say of its tokens."""

    config: dict[str, Any]  # The ids for config.json.
    generation: dict[str, Any]  # The whole generation config. It is empty if the model came with none.


def token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> TokenIds:
    """Returns the ids for a checkpoint that is exported with this tokenizer.

    A pretrained model keeps its ids, and also stops where its new documents ended. In any other model, the config's
    ids may be another tokenizer's.
    """
    manifest = checkpoint.manifest
    ids = TokenIds(
        config={key: manifest.model.get(key) for key in ID_KEYS},
        generation=read_generation_config(checkpoint.folder),
    )
    new_ends = []
    if tokenizer and tokenizer.end_token:
        # Release 0.1.0 kept no generation config, so there the config's end ids must show a pretrained model.
        continues_a_model = bool(manifest.config.get("model.init_from")) and tokenizer.end_id in end_ids(ids.config)
        is_pretrained = bool(ids.generation) or continues_a_model
        ids = _translated(ids, checkpoint, tokenizer)
        ids = _fitted_to(tokenizer, ids, is_pretrained)
        new_ends.append(tokenizer.end_id)
    if tokenizer:
        new_ends += named_end_ids(tokenizer, end_ids(ids.generation))  # config.json must list `eos_token` too.

    vocab_size = manifest.shape.vocab_size
    return TokenIds(
        config=_with_ends(ids.config, new_ends, vocab_size),
        generation=_with_ends(ids.generation, new_ends, vocab_size) if ids.generation else {},
    )


def named_end_ids(tokenizer: Tokenizer, stops: list[int]) -> list[int]:
    """Returns the id of the tokenizer's `eos_token` if it is among the `stops`, and else an empty list."""
    token = tokenizer.named_tokens["eos_token"]
    if not token:
        return []
    return [index for index in stops if tokenizer.engine.id_to_token(index) == token]


def _translated(ids: TokenIds, checkpoint: Checkpoint, tokenizer: Tokenizer) -> TokenIds:
    """Gives each token its id in the export's tokenizer, if that is not the one that the run has stored."""
    try:
        own = stored_tokenizer(checkpoint.folder)
    except InputError:  # Release 0.1.0 stored whatever lay beside the data.
        return ids
    if not own or own.encodes_like(tokenizer):
        return ids
    return TokenIds(
        config=translate_ids(ids.config, own.engine, tokenizer.engine),
        generation=translate_ids(ids.generation, own.engine, tokenizer.engine),
    )


def _fitted_to(tokenizer: Tokenizer, ids: TokenIds, is_pretrained: bool) -> TokenIds:
    """Drops the config's ids that the tokenizer does not bear out, and names the token that begins its documents."""
    # The config's ids are those of the first weights, and a larger vocabulary may have given them to words.
    special = [*tokenizer.engine.get_added_tokens_decoder(), tokenizer.end_id]
    config = {key: value if value in special else None for key, value in ids.config.items()}
    if is_pretrained:
        possible_ends = special + end_ids(ids.generation)
        config["eos_token_id"] = [end for end in end_ids(ids.config) if end in possible_ends]
    else:
        config["eos_token_id"] = None
        config["pad_token_id"] = None

    generation = dict(ids.generation)
    if tokenizer.begin_id is not None:
        config["bos_token_id"] = tokenizer.begin_id
        if generation:
            generation["bos_token_id"] = tokenizer.begin_id
    return TokenIds(config=config, generation=generation)


def _with_ends(config: dict[str, Any], new_ends: list[int], vocab_size: int) -> dict[str, Any]:
    """Adds end ids to either config, and drops each id that lies beyond the model's vocabulary."""
    all_ends = dict.fromkeys(end_ids(config) + new_ends)
    ends = [end for end in all_ends if end < vocab_size]
    config = dict(config)
    if len(ends) == 1:
        config["eos_token_id"] = ends[0]
    else:
        config["eos_token_id"] = ends or None
    for key in ID_KEYS:
        value = config.get(key)
        if isinstance(value, int) and not 0 <= value < vocab_size:
            config[key] = None
    return config
