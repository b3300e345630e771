"""`trainer generate`: samples text from a model."""

import argparse
import itertools

from entrypoint.commands.trained import Trained
from trainer.errors import InputError, Status
from trainer.tokens.tokenizer import load_tokenizer, stored_tokenizer
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    if options.temperature < 0 or options.max_tokens < 1:
        raise InputError("--temperature must be at least 0, and --max-tokens at least 1.")
    trained = Trained.find(options)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else stored_tokenizer(trained.folder)
    if not tokenizer:
        raise InputError(f"{options.run} has no tokenizer. Name one with --tokenizer.")
    begin = [] if tokenizer.begin_id is None else [tokenizer.begin_id]
    prompt = [*begin, *tokenizer.encode([options.prompt])[0].tolist()] or [tokenizer.end_id]
    if max(prompt) >= trained.shape.vocab_size:
        raise InputError(f"The prompt has the token id {max(prompt)}, beyond the model's. Is this its tokenizer?")
    model = trained.load(len(prompt) + options.max_tokens)
    from trainer.tools.inference import Sampling, continue_text

    sampling = Sampling(options.max_tokens, options.temperature, options.seed)
    tokens = continue_text(model, prompt, tokenizer.vocab_size, sampling)
    console.say(
        tokenizer.engine.decode([*prompt, *itertools.takewhile(lambda token: token != tokenizer.end_id, tokens)])
    )
    return Status.DONE
