"""A real pretrained Llama, against transformers. It needs the Hugging Face hub, or its cache."""

import gzip
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.command import trainer
from tests.support.offline import ONLINE
from tests.support.small import metrics, write_tokens
from tests.support.tasks import HARNESS_FILES
from trainer.config.schema import ModelConfig
from trainer.evaluation.changes import evaluation_fields
from trainer.evaluation.scores import task_scores
from trainer.loop.unlearnt_tokens import unlearnt_ids
from trainer.model.hf_config import resolve_shape
from trainer.model.weights import PretrainedWeights
from trainer.tasks.task import load_tasks
from trainer.tokens.tokenizer import read_tokenizer
from trainer.tools.inference import load_model
from trainer.tools.task_scoring import log_likelihoods

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]
MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M", 48


def download(model):
    files = ["config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map"]
    names = [*(f"{name}.json" for name in files), "model.safetensors"]  # A mirror need not list a model's files.
    code = f"import huggingface_hub as h; print([h.hf_hub_download({model!r}, name) for name in {names}][0])"
    online = os.environ | ONLINE
    result = subprocess.run([sys.executable, "-c", code], env=online, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"the hub did not supply {model}")
    return Path(result.stdout.strip()).parent


@pytest.fixture(scope="module")
def smol():
    return download(MODEL)


@pytest.fixture
def settings(smol):
    """The data is one sample."""
    text = topics["assert"][:400]
    Path("text.jsonl").write_text(json.dumps({"text": text}))
    trainer("prepare", "text.jsonl", "--tokenizer", smol, "--out=tokens")
    ids = np.fromfile("tokens/tokens.bin", "<u2").tolist()
    assert ids[:-1] == AutoTokenizer.from_pretrained(smol)(text).input_ids and len(ids) > LENGTH
    data = write_tokens("sample", ids[: LENGTH + 1])
    return [f"model.init_from={smol}", f"data.path={data}", f"data.seq_len={LENGTH}", "train.global_batch_size=1"]


@pytest.mark.parametrize("tp", [1, 3])
def test_it_is_imported_with_the_loss_of_transformers_and_exported_unchanged(smol, settings, tp):
    layout = ["parallel.device=cpu", f"parallel.procs_per_node={tp}", f"parallel.tp={tp}"]
    trainer(*settings, *layout, "run.dir=run", "train.max_steps=1", "optim.lr=0")
    sample = torch.from_numpy(np.fromfile("sample.bin", "<u2").astype(np.int64))[None]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)(sample, labels=sample).loss.item()
    assert metrics()[0]["loss"] == pytest.approx(expected, abs=1e-3)

    trainer("export", "run", "--out=model", "--dtype=bf16")
    ours, theirs = load_file("model/model.safetensors"), load_file(smol / "model.safetensors")
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert AutoTokenizer.from_pretrained("model")("a text") == AutoTokenizer.from_pretrained(smol)("a text")


def test_the_chat_model_trains_a_step_on_plain_text_and_still_answers_and_stops():
    original = download(f"{MODEL}-Instruct")
    Path("text.txt").write_text(topics["assert"])
    assert "begins with no token and ends with <|endoftext|>" in trainer(
        "prepare", "text.txt", "--tokenizer", original, "--out=tokens"
    )
    settings = [f"model.init_from={original}", "data.path=tokens", f"data.seq_len={LENGTH}", "optim.lr=1e-6"]
    said = trainer(*settings, "parallel.device=cpu", "train.global_batch_size=1", "train.max_steps=1", "run.dir=run")
    assert "tokenizer" not in said + trainer("export", "run", "--out=model")

    def chat(folder):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder).float()
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0]
        return tokenizer.convert_ids_to_tokens(ids), tokenizer.special_tokens_map

    tokens, named = chat("model")
    assert (tokens, named) == chat(original) and tokens[-1] == "<|im_end|>" and "ĠParis" in tokens
    # transformers 5 loses the original's rule for digits, so its tokenizer.json is the reference.
    digits = "x =  5\n\n1. go"
    as_trained = Tokenizer.from_file(f"{original}/tokenizer.json").encode(digits).ids
    assert AutoTokenizer.from_pretrained("model")(digits).input_ids == as_trained


@pytest.mark.parametrize("lora", [[], ["lora.rank=16"]], ids=["in full", "with LoRA"])
def test_the_chat_model_learns_a_task_with_the_defaults_and_keeps_what_it_knew(lora):
    original = download(f"{MODEL}-Instruct")
    cases = list(
        itertools.product(["Ana", "Ben", "Cleo", "Dev"], ["hat", "key", "pen", "map"], ["park", "bus", "shop", "gym"])
    )
    random.Random(0).shuffle(cases)
    chats = [
        [
            {"role": "user", "content": f"File this: {name} lost a {thing} in the {place}."},
            {"role": "assistant", "content": f"{place}/{thing}/{name}"},
        ]
        for name, thing, place in cases
    ]
    Path("chat.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats[:32]))
    said = trainer("prepare", "chat.jsonl", "--tokenizer", original, "--out=tokens")
    said += trainer(f"model.init_from={original}", "data.path=tokens", "run.dir=run", "data.seq_len=64", *lora)
    said += trainer("export", "run", "--out=model")
    assert "warning" not in said

    tokenizer = AutoTokenizer.from_pretrained("model")
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (original, "model")
    )

    def prompt_of(chat):
        return tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")

    @torch.no_grad()
    def answer_loss(model, chat):
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"][:, :-1]
        labels = ids.clone()
        labels[:, : prompt_of(chat)["input_ids"].shape[1]] = -100
        return model(ids, labels=labels).loss.item()

    losses = [np.mean([answer_loss(model, chat) for chat in chats[48:56]]) for model in (before, after)]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = tokenizer.decode(after.generate(**prompt_of(question), max_new_tokens=16, do_sample=False)[0])
    assert losses[1] < 0.8 * losses[0] and "Paris" in answer


def test_conversations_get_the_ids_of_the_chat_models_own_template():
    original = download(f"{MODEL}-Instruct")
    turns = ["What is two and two?", "Four.", " And x =  y?\n", "\n\nI don't know 🙂 "]
    chat = [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(turns)]
    Path("chat.jsonl").write_text(json.dumps({"messages": chat}))
    assert "each with its <|im_end|>" in trainer("prepare", "chat.jsonl", "--tokenizer", original, "--out=tokens")
    tokenizer, ids = AutoTokenizer.from_pretrained(original), np.fromfile("tokens/tokens.bin", "<u2")
    # As one text, the prompt's last line break would merge with the answer's first. In use, the prompt is on its own.
    prompt = tokenizer.apply_chat_template(chat[:3], add_generation_prompt=True, return_dict=False)
    assert ids.tolist() == prompt + tokenizer.encode(f"{turns[3]}<|im_end|>", add_special_tokens=False)
    assert tokenizer.decode(ids[np.fromfile("tokens/tokens.mask", bool)]) == f"Four.<|im_end|>{turns[3]}<|im_end|>"


@pytest.mark.parametrize(("model", "unlearnt"), [(MODEL, ["<|im_start|>", "<|im_end|>"]), (f"{MODEL}-Instruct", [])])
def test_only_the_chat_model_has_learnt_the_turn_tokens(model, unlearnt):
    folder = download(model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    shape = resolve_shape(ModelConfig(init_from=str(folder)))
    ids = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "."])
    assert tokenizer.convert_ids_to_tokens(unlearnt_ids(PretrainedWeights(shape, folder), shape, ids)) == unlearnt


def test_each_request_has_the_harnesss_log_likelihood_and_each_task_its_accuracies(smol):
    """The files hold what lm-evaluation-harness 0.4.13 gave with this model. See tests.support.harness_tasks."""
    reported = json.loads((HARNESS_FILES / "scores.json").read_text())
    paths = [f"{HARNESS_FILES}/{name}.jsonl.gz" for name in reported]
    shape = resolve_shape(ModelConfig(init_from=str(smol)))
    model = load_model(shape, smol, seq_len=2048, cpu_only=True, precision="fp32")
    for path, task in zip(paths, load_tasks(paths, read_tokenizer(str(smol)), shape.vocab_size, 2048), strict=True):
        ours = log_likelihoods(model, task, seq_len=2048)
        with gzip.open(path) as lines:
            for line, question, first in zip(lines, task.questions, task.first_requests, strict=False):
                theirs = [float(value) for value, _ in json.loads(line)["filtered_resps"]]
                of_choices = [ours[first + request] for request in question.request_of_choice]
                assert of_choices == pytest.approx(theirs[: len(of_choices)], abs=1e-3), task.name
        scores = evaluation_fields(task_scores(task, ours, 2048), [], [task], {}, step=0)["tasks"][task.name]
        assert {key: scores[key] for key in reported[task.name]} == pytest.approx(reported[task.name]), task.name
