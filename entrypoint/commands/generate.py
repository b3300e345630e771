"""`trainer generate`: samples text from a model."""

import argparse
import itertools

from tokenizers import Tokenizer as Engine

from entrypoint.commands.trained import Trained
from trainer.chat.encoder import ChatEncoder
from trainer.checkpoint.store import Checkpoint
from trainer.errors import InputError, Status
from trainer.model_tokenizer.choice import choose_for_generate
from trainer.model_tokenizer.token_ids import token_ids
from trainer.tokens.generation import end_ids, read_generation_config
from trainer.tokens.prompts import for_prompts
from trainer.tokens.tokenizer import Tokenizer
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    if options.temperature < 0 or options.max_tokens < 1:
        raise InputError("--temperature must be at least 0, and --max-tokens at least 1.")
    trained = Trained.find(options)
    tokenizer = choose_for_generate(trained.folder, options.tokenizer)
    if not tokenizer:
        raise InputError(f"{options.run} has no tokenizer. Name one with --tokenizer.")
    ends = _end_ids(trained, tokenizer)
    prompt = _chat_prompt(tokenizer, options) if options.chat else _text_prompt(tokenizer, options.prompt, ends)
    if max(prompt) >= trained.shape.vocab_size:
        raise InputError(f"The prompt has the token id {max(prompt)}, beyond the model's. Is this its tokenizer?")
    model = trained.load(len(prompt) + options.max_tokens)
    from trainer.tools.inference import Sampling, continue_text

    sampling = Sampling(options.max_tokens, options.temperature, options.seed)
    tokens = continue_text(model, prompt, tokenizer.vocab_size, sampling)
    new = list(itertools.takewhile(lambda token: token not in ends, tokens))
    console.say(tokenizer.engine.decode(new if options.chat else prompt + new))
    return Status.DONE


def _text_prompt(tokenizer: Tokenizer, text: str, ends: list[int]) -> list[int]:
    """Encodes a prompt. As in transformers, the text of a special token is that token."""
    engine = Engine.from_str(for_prompts(tokenizer, 0).definition)
    ids = engine.encode(text).ids
    if ids:
        return ids
    return [ends[0] if ends else 0]  # The model needs a token to go on from.


def _chat_prompt(tokenizer: Tokenizer, options: argparse.Namespace) -> list[int]:
    if "chat_template" not in tokenizer.settings:
        raise InputError(f"{options.tokenizer or options.run} has no chat template. Leave out --chat.")
    encoder = ChatEncoder(tokenizer)
    try:
        return encoder.prompt_ids(options.prompt)
    except InputError as error:
        raise InputError(f"--prompt: {error}") from error


def _end_ids(trained: Trained, tokenizer: Tokenizer) -> list[int]:
    """Returns the ids at which transformers stops: with this folder, or with this run's export."""
    if isinstance(trained.origin, Checkpoint):
        ids = token_ids(trained.origin, tokenizer)
        return end_ids(ids.generation or ids.config)
    return end_ids(read_generation_config(trained.folder))
