"""LoRA on one rank, against PEFT."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from entrypoint.planning.memory import memory_needed
from tests.support import faults
from tests.support.command import ROOT
from tests.support.examples import lora_run
from tests.support.in_process import job_for
from tests.support.lora_peer import assert_follows_peft, one_process_with_lora
from tests.support.small import assert_same_curve, metrics, stored_tensors
from trainer.errors import InputError


@pytest.mark.parametrize(
    "more", ["train.recompute=none", "lora.targets=[v_proj,up_proj] model.overrides.tie_word_embeddings=true"]
)
def test_it_follows_peft_and_both_exports_give_the_same_logits(train, monkeypatch, tmp_path, capsys, more):
    settings = lora_run(train, tmp_path, *more.split())
    peer, batches = one_process_with_lora(train, monkeypatch, *settings)
    train(*settings, "train.stop_after_steps=7")
    train(*settings, "train.recompute=full")
    assert_follows_peft(peer, batches)
    assert all(".lora_" in name for name in stored_tensors("run/checkpoints/step-00000020"))

    assert main(["export", "run", "--out=merged"]) == 0
    adapted, ids = peft.AutoPeftModelForCausalLM.from_pretrained("last"), batches[0].tokens[0]
    merged, base = (AutoModelForCausalLM.from_pretrained(name)(ids).logits for name in ("merged", "base"))
    torch.testing.assert_close(adapted(ids).logits, merged, rtol=0, atol=1e-4)
    assert (merged - base).abs().max() > 0.1
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(metrics()[-1]["val_loss"], abs=1e-5)


def test_the_first_adapters_have_pefts_distribution(train, monkeypatch, tmp_path):
    ours, _ = one_process_with_lora(train, monkeypatch, *lora_run(train, tmp_path, "lora.rank=64", "train.max_steps=0"))
    config = peft.LoraConfig(r=64, target_modules="all-linear")
    theirs = dict(peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).named_parameters())
    assert dict(ours.named_parameters()).keys() == theirs.keys()
    for name, weight in ours.named_parameters():
        moments = [[each.std().item(), each.abs().max().item()] for each in (weight, theirs[name])]
        assert moments[0] == pytest.approx(moments[1], rel=0.06)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_weights_have_no_gradient_or_state_and_plan_knows_it(
    train, small_config, monkeypatch, tmp_path, precision
):
    settings, held = lora_run(train, tmp_path, f"train.precision={precision}", "train.max_steps=2"), []

    def count(backend, *_):
        weights = [*backend.parameters.values(), *backend.frozen.values()]
        moments = [state[kind] for state in backend.optimizer.state.values() for kind in ("exp_avg", "exp_avg_sq")]
        kinds = weights, [weight.grad for weight in weights if weight.grad is not None], moments
        held.append([sum(each.numel() * each.element_size() for each in kind) for kind in kinds])

    faults.before(faults.Backend, "clip_and_check", count, monkeypatch.setattr)
    train(*settings)
    planned = memory_needed(job_for(small_config, *settings).workload_at(1))
    adapters = 2 * 3 * (64 + 40 + 40 + 64 + 3 * 72)
    assert held[0] == [planned.weights, planned.gradients, planned.optimizer] and planned.gradients == 4 * adapters


def test_the_base_is_known_by_its_values_wherever_it_lies(train, tmp_path, capsys):
    settings = lora_run(train, tmp_path)
    train(*settings, "run.dir=whole")
    train(*settings, "train.stop_after_steps=4")
    other = AutoModelForCausalLM.from_pretrained("base")
    other.save_pretrained("in-parts", max_shard_size="20KB")
    other.model.layers[1].mlp.up_proj.weight.data[7, 7] += 1e-3
    other.save_pretrained("other")
    shutil.rmtree("base")
    with pytest.raises(InputError, match="The adapters were trained on the weights that were in .*base"):
        train(*settings, "model.init_from=other")
    for flags, advice in (([], "Say where they are with --base"), (["--base=other"], "Name the right ones")):
        assert main(["export", "run", "--out=model", *flags]) == 2 and advice in capsys.readouterr().err
    assert main(["export", "run", "--out=model", "--base=seeded"]) == 0
    train(*settings, "model.init_from=in-parts", "train.stop_after_steps=4")
    train(*settings, "model.init_from=seeded")
    assert_same_curve("run", "whole", tolerance=0)


def test_an_average_is_the_mean_of_the_merged_models(train, tmp_path, capsys):
    train(*lora_run(train, tmp_path, "train.max_steps=8"))
    for name, arguments in {
        "mean": ["run", "--average-last=2"],
        "4": ["run/checkpoints/step-00000004"],
        "8": ["run"],
    }.items():
        assert main(["export", *arguments, f"--out={name}"]) == 0
    mean, first, last = (AutoModelForCausalLM.from_pretrained(name).state_dict() for name in ("mean", "4", "8"))
    torch.testing.assert_close(mean, {name: (first[name] + last[name]) / 2 for name in mean})
    assert main(["export", "run", "--average-last=2", "--adapter", "--out=no"]) == 2
    assert main(["export", "seeded", "--adapter", "--out=no"]) == 2 and not Path("no").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("lora.alpha=6", "lora was .*5.* is .*6"),
        ("lora.rank=0", "lora was .* is None"),
        ("run.dir=new model.init_from=", "no weights to adapt"),
        ("run.dir=new lora.targets=[qproj]", "Did you mean q_proj"),
        ("run.dir=new model.overrides.vocab_size=99 lora.also_train=[lm_head]", "would not train the new rows"),
        ("run.dir=new lora.also_train=[lm_heads]", "Did you mean lm_head"),
        ("run.dir=new lora.also_train=[] train.only=embeddings", "would train nothing"),
        ('stages=[{"after_step":1,"train.only":"embeddings"}]', "would train nothing"),
        ("lora.also_train=[lm_head]", "lora was .* is .*lm_head"),
        ("run.dir=new checkpoint.resume=seeded/checkpoints/step-00000000", "cannot turn LoRA on or off"),
    ],
)
def test_what_cannot_work_is_refused_by_name(train, tmp_path, changes, message):
    train(*(settings := lora_run(train, tmp_path)), "train.stop_after_steps=1")
    with pytest.raises(InputError, match=message):
        train(*settings, *changes.split())


def test_a_run_written_in_format_2_continues_as_it_did_then(train):
    """It has LoRA, packed examples in token format 2, a stage and a rollback. Never make it anew."""
    fixture = ROOT / "tests/fixtures/format-2"
    shutil.copytree(fixture, ".", dirs_exist_ok=True)
    assert main(["export", "run", "--out=model", "--base=base"]) == 0
    train(*json.loads(Path("settings.json").read_text()))
    assert len(metrics(fixture / "run")) == 7
    assert_same_curve("run", "unbroken", tolerance=1e-5)
