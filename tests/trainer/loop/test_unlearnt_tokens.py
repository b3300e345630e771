"""LoRA on turn tokens that the base never learnt."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrypoint.cli import main
from entrypoint.planning.foresight import foreseen
from tests.support.in_process import job_for
from tests.support.published import BEGIN, END, PAD, TURN, write_model, write_tokenizer
from tests.support.small import metrics
from trainer.checkpoint.locate import find_checkpoint
from trainer.errors import InputError
from trainer.loop import also_train

RESERVED = [f"<|reserved_{number}|>" for number in range(4)]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
BEGIN_ID, TURN_ID = 256, 258
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]


def lora_on_chats(unlearnt, template="chat.jinja", noise=0.0, **changes):
    """Makes a base whose `unlearnt` ids share their row of the head with the reserved ones, as in Llama 3's base."""
    model = write_model("base", vocab_size=264, **changes)
    head = model.lm_head.weight.data
    rows = [*unlearnt, *range(260, 264)]
    head[rows] = head[263] * (1 + noise * torch.randn(len(rows), head.shape[1]))
    model.save_pretrained("base")
    write_tokenizer("base", special=(BEGIN, END, TURN, PAD, *RESERVED), bos_token=BEGIN, eos_token=END)
    Path("chat.jinja").write_text(TEMPLATE)
    Path("chats.jsonl").write_text(8 * (json.dumps({"messages": CHAT}) + "\n"))
    assert main(["prepare", "chats.jsonl", "--tokenizer=base", f"--chat-template={template}", "--out=tokens"]) == 0
    data = ["data.path=tokens", "data.val_path=[]", "data.seq_len=64", "data.document_mask=true"]
    return ["model.init_from=base", "lora.rank=2", "train.max_steps=2", *data]


@pytest.mark.parametrize(("noise", "tied"), [(0.0, False), (0.02, False), (0.02, True)])
def test_their_rows_train_by_default_and_the_model_ends_its_turn(train, noise, tied, capsys):
    settings = lora_on_chats([TURN_ID], noise=noise, tie_word_embeddings=tied)
    train(*settings, "train.max_steps=60", "optim.lr=0.03", "checkpoint.every_steps=0")
    assert "The answers hold <|eot_id|>, which the base model never learnt" in capsys.readouterr().out

    assert main(["export", "run", "--out=model"]) == 0
    tokenizer = AutoTokenizer.from_pretrained("model")
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt", return_dict=False)
    written = AutoModelForCausalLM.from_pretrained("model").generate(prompt, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(written[0, prompt.shape[1] :]) == f"Hello.{TURN}"


@pytest.mark.parametrize("frozen_head", ["[]", "[embed_tokens]"])
def test_a_head_that_the_user_freezes_is_refused_by_the_tokens_name(train, frozen_head):
    with pytest.raises(InputError, match=r"The answers hold <\|eot_id\|>, which the base model never learnt"):
        train(*lora_on_chats([TURN_ID]), f"lora.also_train={frozen_head}")
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.heavy
@pytest.mark.parametrize(("unlearnt", "whole"), [([TURN_ID], ["embed_tokens", "lm_head"]), ([], [])])
def test_plan_and_precompiling_foresee_the_choice(small_config, capsys, unlearnt, whole):
    settings = lora_on_chats(unlearnt)
    assert foreseen(job_for(small_config, *settings), must_know=True).config.flat()["lora.also_train"] == whole
    capsys.readouterr()
    assert main(["plan", "--config", small_config, *settings, "--json"]) == 0
    adapters = 2 * 2 * (4 * 32 + 3 * 40)
    assert json.loads(capsys.readouterr().out)["trained_parameters"] == adapters + len(whole) * 264 * 16

    Path("base/model.safetensors").unlink()
    assert main(["plan", "--config", small_config, *settings]) == 0
    assert "LoRA will also train the embedding and the head" in capsys.readouterr().out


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
    assert find_checkpoint("run").manifest.config["lora.also_train"] == []


def test_a_run_that_began_before_this_check_goes_on(train, monkeypatch):
    settings = lora_on_chats([TURN_ID])
    with monkeypatch.context() as patches:
        patches.setattr(also_train, "unlearnt_turn_tokens", lambda *_: [])
        train(*settings, "train.stop_after_steps=1")
    train(*settings)
    assert len(metrics()) == 2
