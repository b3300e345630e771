"""Questions for the small model, a tokenizer for them, and their scores by transformers."""

import json
import math
import random
import string
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from tests.support.small import VOCAB

CHARACTERS = f"{string.ascii_letters}{string.digits} .\n"  # With the begin and the end token, they are the small VOCAB.
BEGIN = VOCAB - 2
HARNESS_FILES = Path(__file__).parents[1] / "fixtures/harness"


def write_tokenizer(folder="tokenizer"):
    """Each character is a token, and a text gets a begin token, as with Llama 3."""
    engine = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(CHARACTERS)}, []))
    engine.add_special_tokens(["<s>", "</s>"])
    engine.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BEGIN)])
    Path(folder).mkdir(exist_ok=True)
    engine.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return folder


def some_questions(count=13, longest_context=18):
    """A few contexts are empty, and a few are too long for the small config's samples."""
    chance = random.Random(count)

    def word(length):
        return "".join(chance.choices(string.ascii_lowercase, k=length))

    questions = []
    for number in range(count):
        choices = [word(chance.randint(1, 4)) for _ in range(chance.randint(2, 4))]
        context = word(number * 3 % (longest_context + 1))
        questions.append({"context": context, "choices": choices, "answer": chance.randrange(len(choices))})
    return questions


def write_task(questions=None, path="quiz.jsonl"):
    Path(path).write_text("".join(json.dumps(question) + "\n" for question in questions or some_questions()))
    return path


def with_quiz(questions=None):
    """Returns the settings that give the small config one task, named quiz."""
    return [f"eval.tasks={write_task(questions)}", f"data.tokenizer={write_tokenizer()}"]


@torch.no_grad()
def peer_log_likelihood(peer, context, choice, seq_len):
    ids = torch.tensor([BEGIN, *map(CHARACTERS.index, f"{context} {choice}")])[-(seq_len + 1) :]
    log_probabilities = peer(ids[None, :-1]).logits[0].log_softmax(-1)
    return log_probabilities.gather(1, ids[1:, None])[-(len(choice) + 1) :].sum().item()


def peer_scores(peer, questions=None, seq_len=16):
    """Returns what a record should say of the task, within 1e-4."""
    values = {"acc": [], "acc_norm": [], "bits_per_byte": []}
    for question in questions or some_questions():
        choices = question["choices"]
        answer = question["answer"]
        sums = [peer_log_likelihood(peer, question["context"], choice, seq_len) for choice in choices]
        values["acc"].append(np.argmax(sums) == answer)
        values["acc_norm"].append(np.argmax(np.divide(sums, [len(choice) for choice in choices])) == answer)
        values["bits_per_byte"].append(-sums[answer] / math.log(2) / (len(choices[answer]) + 1))
    scores = {"count": len(values["acc"])}
    for key, of_questions in values.items():
        scores[key] = np.mean(of_questions)
        scores[f"{key}_stderr"] = np.std(of_questions, ddof=1) / math.sqrt(len(of_questions))
    return pytest.approx(scores, abs=1e-4)
