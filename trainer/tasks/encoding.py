"""Turns requests into token ids, by lm-evaluation-harness's rule."""

from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from trainer.tasks.question import Request
from trainer.tokens.prompts import for_prompts
from trainer.tokens.tokenizer import Tokenizer


class EncodedRequest(NamedTuple):
    context: list[int]
    continuation: list[int]


class RequestEncoder:
    """Encodes as the harness does with the model's export. So a context begins as the model's prompts do."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        prompt_tokenizer = for_prompts(tokenizer.as_published(), seq_len=0)
        self._engine = tokenizers.Tokenizer.from_str(prompt_tokenizer.definition)
        named = prompt_tokenizer.named_tokens
        # It stands in for an empty context, since the first token of a continuation needs one before it.
        self._prefix = named["bos_token"] or named["eos_token"]

    def encode(self, requests: Sequence[Request]) -> list[EncodedRequest]:
        """Encodes many requests at once, on all cores. A request that cannot be encoded has an empty part."""
        # Spaces at the end of a context belong to the next word.
        contexts = [request.context.rstrip() for request in requests]
        wholes = [request.context + request.continuation for request in requests]
        ids_of = self._ids_by_text([*contexts, *wholes])
        encoded = []
        for request, context, whole in zip(requests, contexts, wholes, strict=True):
            context_ids = ids_of[context]
            if request.context and context_ids:
                encoded.append(EncodedRequest(context_ids, ids_of[whole][len(context_ids) :]))
            else:
                encoded.append(self._after_prefix(whole))
        return encoded

    def _ids_by_text(self, texts: list[str]) -> dict[str, list[int]]:
        """Encodes each text once. One that spells out the begin token, as a chat template does, gets no second one."""
        distinct = list(dict.fromkeys(texts))
        ids_by_text: dict[str, list[int]] = {}
        for has_prefix in (False, True):
            group = [text for text in distinct if bool(self._prefix and text.startswith(self._prefix)) == has_prefix]
            encodings = self._engine.encode_batch_fast(group, add_special_tokens=not has_prefix)
            ids_by_text |= {text: encoding.ids for text, encoding in zip(group, encodings, strict=True)}
        return ids_by_text

    def _after_prefix(self, continuation: str) -> EncodedRequest:
        ids = self._engine.encode(continuation, add_special_tokens=False).ids
        prefix_id = self._engine.token_to_id(self._prefix or "")
        if prefix_id is None:
            return EncodedRequest([], ids)
        has_prefix = ids[:1] == [prefix_id]
        return EncodedRequest([prefix_id], ids[1:] if has_prefix else ids)
