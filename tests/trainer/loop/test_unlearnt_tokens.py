"""LoRA on turn tokens that the base never learnt."""

import json
from pathlib import Path

import pytest
import torch

from entrypoint.cli import main
from tests.support.published import BEGIN, END, PAD, TURN, write_model, write_tokenizer
from tests.support.small import metrics
from trainer.errors import InputError
from trainer.loop import load_model

RESERVED = [f"<|reserved_{number}|>" for number in range(4)]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
BEGIN_ID, TURN_ID = 256, 258


def lora_on_chats(unlearnt, template="chat.jinja", noise=0.0, **changes):
    """Makes a base whose `unlearnt` ids share their row of the head with the reserved ones, as in Llama 3's base."""
    model = write_model("base", vocab_size=264, **changes)
    head = model.lm_head.weight.data
    rows = [*unlearnt, *range(260, 264)]
    head[rows] = head[263] * (1 + noise * torch.randn(len(rows), head.shape[1]))
    model.save_pretrained("base")
    write_tokenizer("base", special=(BEGIN, END, TURN, PAD, *RESERVED), bos_token=BEGIN, eos_token=END)
    Path("chat.jinja").write_text(TEMPLATE)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    Path("chats.jsonl").write_text(8 * (json.dumps({"messages": chat}) + "\n"))
    assert main(["prepare", "chats.jsonl", "--tokenizer=base", f"--chat-template={template}", "--out=tokens"]) == 0
    data = ["data.path=tokens", "data.val_path=[]", "data.seq_len=64", "data.document_mask=true"]
    return ["model.init_from=base", "lora.rank=2", "train.max_steps=2", *data]


@pytest.mark.parametrize(("noise", "tied"), [(0.0, False), (0.02, False), (0.02, True)])
def test_it_is_refused_before_the_first_step_by_the_tokens_name(train, noise, tied):
    settings = lora_on_chats([TURN_ID], noise=noise, tie_word_embeddings=tied)
    with pytest.raises(InputError, match=r"The answers hold <\|eot_id\|>, which the base model never learnt"):
        train(*settings)
    assert not Path("run/metrics.jsonl").exists()
    train(*settings, "lora.rank=0")
    assert len(metrics()) == 2


@pytest.mark.parametrize(
    "case",
    [
        {"unlearnt": [BEGIN_ID]},
        {"unlearnt": [BEGIN_ID, TURN_ID], "template": "instruction"},
        {"unlearnt": [], "initializer_range": 0.002},
    ],
)
def test_tokens_that_no_answer_holds_and_a_random_model_do_not_matter(train, case):
    train(*lora_on_chats(**case))
    assert len(metrics()) == 2


def test_a_run_that_began_before_this_check_goes_on(train, monkeypatch):
    settings = lora_on_chats([TURN_ID])
    with monkeypatch.context() as patches:
        patches.setattr(load_model, "refuse_unlearnt_tokens", lambda *_: None)
        train(*settings, "train.stop_after_steps=1")
    train(*settings)
    assert len(metrics()) == 2
