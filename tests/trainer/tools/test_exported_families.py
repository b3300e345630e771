"""An export of each family loads as the class that went in, and chats as before."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrypoint.cli import main
from tests.support.families import SMALL_FAMILIES, write_family
from tests.support.published import write_json, write_tokenizer
from tests.trainer.prepare.test_prepare import prepare
from trainer.config.schema import ModelConfig
from trainer.model.hf_config import resolve_shape
from trainer.tools.inference import Sampling, continue_text, load_model

TEXT_END, START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [{"role": "user", "content": "What's 12 + 30?"}, {"role": "assistant", "content": "It is 42."}]


def write_chat_model(model_type):
    """As Qwen's chat models are laid out: the config names a begin token that the tokenizer never adds."""
    named = {"bos_token": None, "eos_token": TURN_END, "pad_token": TEXT_END, "tokenizer_class": "Qwen2Tokenizer"}
    write_tokenizer("base", [TEXT_END, START, TURN_END], chat_template=TEMPLATE, **named)
    write_family(model_type, vocab_size=270, bos_token_id=256, eos_token_id=258)
    write_json("base/generation_config.json", {"bos_token_id": 256, "eos_token_id": [258, 256], "pad_token_id": 256})


def answer_of(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_dict=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    return type(model), ids.tolist(), tokenizer("Plain text").input_ids, set(model.generation_config.eos_token_id)


@pytest.mark.parametrize("model_type", SMALL_FAMILIES)
def test_an_export_chats_as_its_base_did(train, model_type):
    write_chat_model(model_type)
    write_json("chat.jsonl", {"messages": CHAT})
    prepare("chat.jsonl", tokenizer="base", out="tokens")
    train("model.init_from=base", "data.path=tokens", "data.val_path=", "data.seq_len=64", "train.max_steps=0")
    assert main(["export", "run", "--out=export"]) == 0
    assert answer_of("export") == answer_of("base")


def test_generate_keeps_to_the_window_as_transformers_does():
    peer = write_family("mistral", initializer_range=0.5)
    model = load_model(resolve_shape(ModelConfig(init_from="base")), Path("base"), 32, True, "fp32")
    ours = list(continue_text(model, [1, 2], peer.config.vocab_size, Sampling(20, temperature=0, seed=0)))
    assert [1, 2, *ours] == peer.generate(torch.tensor([[1, 2]]), max_new_tokens=20, do_sample=False)[0].tolist()


@pytest.mark.parametrize("is_qwens", [False, True])
def test_a_new_qwen2_model_is_warned_of_a_tokenizer_that_transformers_5_would_rebuild(train, capsys, is_qwens):
    write_chat_model("qwen2")
    if is_qwens:
        definition = json.loads(Path("base/tokenizer.json").read_text())
        words = {"type": "Split", "pattern": {"Regex": r"\p{L}+|\p{N}|\s+"}, "behavior": "Isolated", "invert": False}
        steps = {"type": "Sequence", "pretokenizers": [words, definition["pre_tokenizer"]]}
        write_json("base/tokenizer.json", definition | {"normalizer": {"type": "NFC"}, "pre_tokenizer": steps})
    Path("text.txt").write_text("Some words. " * 50)
    prepare("text.txt", tokenizer="base", out="tokens")
    train("model.config=base", "data.path=tokens", "data.val_path=", "train.max_steps=1")
    assert ("PreTrainedTokenizerFast" in capsys.readouterr().err) != is_qwens
