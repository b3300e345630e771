"""Makes a tokenizer that was used for documents into one for a model's prompts."""

from dataclasses import replace

from tokenizers import processors

from trainer.tokens.document_tokens import added_around
from trainer.tokens.settings import only_added_tokens_named
from trainer.tokens.tokenizer import DOUBT, Tokenizer


def for_prompts(tokenizer: Tokenizer, seq_len: int) -> Tokenizer:
    """Returns the tokenizer so that it begins a prompt as the documents began, and neither ends, cuts nor pads it."""
    engine = tokenizer.prompt_engine()
    if tokenizer.end_token:  # Without one, nothing is known of its documents.
        added = added_around(engine)
        wanted_before = [tokenizer.begin_token] if tokenizer.begin_token else []
        if added.before != wanted_before or added.after:
            engine.post_processor = _adding_only_begin_token(tokenizer)

    settings = only_added_tokens_named(tokenizer.settings, engine)
    settings.pop(DOUBT, None)
    limit = settings.get("model_max_length")
    if isinstance(limit, int | float):
        settings["model_max_length"] = max(limit, seq_len)
    return replace(tokenizer, definition=engine.to_str(), settings=settings)


def _adding_only_begin_token(tokenizer: Tokenizer) -> processors.TemplateProcessing:
    if not tokenizer.begin_token:
        return processors.TemplateProcessing(single="$A", pair="$A $B:1", special_tokens=[])
    begin = {"id": "begin", "ids": [tokenizer.begin_id], "tokens": [tokenizer.begin_token]}
    return processors.TemplateProcessing(single="begin $A", pair="begin $A begin $B:1", special_tokens=[begin])
