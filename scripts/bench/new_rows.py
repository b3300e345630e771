"""Compares ways to begin the rows of new tokens, by bits per byte before and after a warm-up of the embeddings.

    python scripts/bench/new_rows.py MODEL EXTENDED_TOKENIZER TEXT.jsonl

Each fifth record of the text is held out. The rules for an untied head run on a copy of the model that is untied.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 128
STEPS = 12
LEARNING_RATE = 1e-3

Rule = Callable[[torch.Tensor, list[int]], torch.Tensor]  # Takes the old rows, and a new token's old pieces.


def weighted(ratio: float) -> Rule:
    """Each piece weighs `ratio` times as much as the one before."""

    def rule(rows: torch.Tensor, pieces: list[int]) -> torch.Tensor:
        weights = ratio ** torch.arange(float(len(pieces)))
        return weights / weights.sum() @ rows[pieces]

    return rule


RULES: dict[str, Rule] = {
    "mean of all rows": lambda rows, _: rows.mean(0),
    "mean": weighted(1),
    "first": lambda rows, pieces: rows[pieces[0]],
    "last": lambda rows, pieces: rows[pieces[-1]],
    "early pieces weigh more": weighted(0.5),
    "late pieces weigh more": weighted(2),
}
TIED = [(name, None) for name in RULES]
UNTIED = [
    ("mean", "mean"),
    ("mean", "first"),
    ("mean", "early pieces weigh more"),
    ("late pieces weigh more", "mean"),
    ("late pieces weigh more", "early pieces weigh more"),
    ("last", "first"),
]


def grown_model(name: str, pieces: list[list[int]], of_embedding: str, of_head: str | None) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)

    def grown(rows: torch.Tensor, rule: Rule) -> torch.nn.Parameter:
        new_rows = [rule(rows, each) if each else rows.mean(0) for each in pieces]
        return torch.nn.Parameter(torch.cat([rows, torch.stack(new_rows)]))

    embedding = model.get_input_embeddings()
    embedding.weight = grown(embedding.weight, RULES[of_embedding])
    model.lm_head.weight = grown(model.lm_head.weight, RULES[of_head]) if of_head else embedding.weight
    return model


def summed_loss(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="sum")


def samples_of(tokenizer: AutoTokenizer, texts: list[str]) -> list[torch.Tensor]:
    ids = [index for text in texts for index in (tokenizer.eos_token_id, *tokenizer.encode(text))]
    return [torch.tensor(ids[start : start + LENGTH + 1]) for start in range(0, len(ids) - 1, LENGTH)]


@torch.no_grad()
def bits_per_byte(model: torch.nn.Module, tokenizer: AutoTokenizer, texts: list[str]) -> float:
    nats = sum(summed_loss(model, ids).item() for ids in samples_of(tokenizer, texts))
    return nats / math.log(2) / len("".join(texts).encode())


def warm_up(model: torch.nn.Module, samples: list[torch.Tensor]) -> None:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0)
    for ids in samples[:STEPS]:
        (summed_loss(model, ids) / LENGTH).backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("text", type=Path)
    options = parser.parse_args()

    texts = [json.loads(line)["text"] for line in options.text.read_text().splitlines()]
    held_out = texts[4::5]
    training = [text for text in texts if text not in held_out]
    old = AutoTokenizer.from_pretrained(options.model)
    new = AutoTokenizer.from_pretrained(options.tokenizer)
    new_tokens = new.convert_ids_to_tokens(range(len(old), len(new)))
    pieces = [[piece.id for piece in old.backend_tokenizer.model.tokenize(token)] for token in new_tokens]

    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    print(f"The base model: {bits_per_byte(base, old, held_out):.3f}")
    for of_embedding, of_head in TIED + UNTIED:
        model = grown_model(options.model, pieces, of_embedding, of_head)
        at_first = bits_per_byte(model, new, held_out)
        warm_up(model, samples_of(new, training))
        warmed_up = bits_per_byte(model, new, held_out)
        print(f"Embedding: {of_embedding}; head: {of_head or 'tied'}: {at_first:.3f}, then {warmed_up:.3f}", flush=True)


if __name__ == "__main__":
    main()
