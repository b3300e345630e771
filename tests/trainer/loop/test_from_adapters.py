"""model.init_from with a PEFT adapter or a LoRA run, and the exports of LoRA runs, against PEFT."""

import json
import shutil
from pathlib import Path

import peft
import pytest
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support import faults
from tests.support.adapters import assert_same_logits, edit_adapter_config, write_adapter
from tests.support.examples import lora_run, loss_by_example
from tests.support.lora_peer import assert_follows_peft
from tests.support.small import VOCAB, assert_same_curve, saved_steps, trained_steps
from trainer.errors import InputError


@pytest.fixture
def settings(train, tmp_path):
    return lora_run(train, tmp_path)


@pytest.fixture
def batches(monkeypatch):
    seen = []
    faults.before_step(lambda _step, _module, batch: seen.append(batch), monkeypatch.setattr)
    return seen


def exported(run, *flags):
    shutil.rmtree("out", ignore_errors=True)
    assert main(["export", run, "--out=out", *flags]) == 0
    loader = peft.AutoPeftModelForCausalLM if "--adapter" in flags else AutoModelForCausalLM
    return loader.from_pretrained("out")


def refusal_of(capsys, *arguments):
    capsys.readouterr()
    assert main(["export", *arguments, "--out=refused"]) == 2
    assert not Path("refused").exists()
    return capsys.readouterr().err


def test_a_run_of_the_same_rank_trains_the_adapter_on_as_peft_does(train, settings, batches):
    write_adapter("adapter")
    peer = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", is_trainable=True)
    train(*settings, "model.init_from=adapter", "train.stop_after_steps=7")
    shutil.rmtree("adapter")
    train(*settings, "model.init_from=adapter")
    assert_follows_peft(peer, batches)
    assert_same_logits(exported("run", "--adapter"), peer)


@pytest.mark.parametrize("origin", ["adapter", "parent"])
@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        ("lora.rank=0", None),
        ("lora.rank=8", None),
        ("lora.rank=2", "its rank is 3"),
        ("lora.targets=[q_proj]", "not among lora.targets"),
    ],
)
def test_any_run_begins_as_pefts_model_resumes_and_exports(train, settings, batches, capsys, origin, change, obstacle):
    if origin == "parent":
        train(*settings, "run.dir=parent", "train.max_steps=6")
        expected = exported("parent", "--adapter")
    else:
        expected = write_adapter("adapter", use_rslora=True, rank_pattern={"v_proj": 1})
    settings += [f"model.init_from={origin}", change, "train.max_steps=4"]
    batches.clear()
    capsys.readouterr()
    train(*settings, "run.dir=whole")
    assert not obstacle or obstacle in capsys.readouterr().out
    first_loss = loss_by_example(expected, batches[0].tokens.flatten(0, 1), None).item()
    assert trained_steps("whole")[0]["loss"] == pytest.approx(first_loss, abs=1e-5)

    train(*settings, "train.stop_after_steps=2")
    train(*settings)
    assert_same_curve("run", "whole", tolerance=0)
    merged = exported("run")
    capsys.readouterr()
    for name in ("run", "out"):
        assert main(["eval", name, *settings[1:3], "data.seq_len=16", "--json"]) == 0
    of_run, of_export = (json.loads(line)["val_loss"] for line in capsys.readouterr().out.splitlines())
    assert of_run == pytest.approx(of_export, abs=1e-5)

    train(*settings, "run.dir=untrained", "train.max_steps=0")
    assert_same_logits(exported("untrained"), expected)
    if obstacle:
        assert "is merged into its frozen weights" in refusal_of(capsys, "run", "--adapter")
    elif change != "lora.rank=0":
        assert_same_logits(exported("run", "--adapter"), merged)


@pytest.mark.parametrize("rank", [0, 3])
def test_an_adapter_with_new_tokens_unties_and_grows_the_model(train, tmp_path, rank):
    settings = lora_run(train, tmp_path, "model.overrides.tie_word_embeddings=true")[:-1]
    expected = write_adapter("adapter", vocab_size=VOCAB + 5, modules_to_save=["embed_tokens", "lm_head"])
    train(*settings, "model.init_from=adapter", f"lora.rank={rank}", "train.max_steps=0")
    assert_same_logits(exported("run"), expected)


def test_a_merged_adapter_and_its_base_are_known_by_their_values_wherever_they_lie(train, settings, capsys):
    expected = write_adapter("adapter")
    train(*settings, "model.init_from=adapter", "lora.rank=2", "train.max_steps=0")
    train(*settings, "model.init_from=run", "lora.rank=1", "train.max_steps=0", "run.dir=child")
    Path("base").rename("moved")
    for run in ("run", "child"):
        assert_same_logits(exported(run, "--base=moved"), expected)
    edit_adapter_config("adapter", base_model_name_or_path="moved", lora_alpha=6)
    assert "Name the right ones" in refusal_of(capsys, "run")
    edit_adapter_config("adapter", lora_alpha=5)
    Path("adapter").rename("elsewhere")
    assert_same_logits(exported("run", "--base=elsewhere"), expected)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_run_that_began_without_the_adapter_in_its_models_folder_goes_on_without_it(train, settings, rank):
    settings += [f"lora.rank={rank}", "train.max_steps=4"]
    train(*settings, "run.dir=whole")
    train(*settings, "train.stop_after_steps=2")
    write_adapter("base", use_dora=True)
    train(*settings)
    assert_same_curve("run", "whole", tolerance=0)


def test_doctor_reads_an_adapter_and_misses_a_lora_runs_base(train, small_config, settings, capsys):
    def doctor(origin):
        capsys.readouterr()
        main(["doctor", f"--config={small_config}", "run.dir=new", f"model.init_from={origin}"])
        return "".join(capsys.readouterr())

    write_adapter("adapter")
    train(*settings, "train.max_steps=1")
    assert "base has each of the model's weights" in doctor("adapter")
    assert "apply to" in doctor("run")
    shutil.rmtree("base")
    assert "need the weights that were in" in doctor("run")
    with pytest.raises(InputError, match="to trainer export --base"):
        train(*settings, "run.dir=new", "model.init_from=run")


def test_pruning_spares_the_checkpoint_that_is_a_lora_runs_base(train, settings):
    parent = ["run.dir=parent", "checkpoint.keep=1", "train.max_steps=12"]
    train(*parent, "train.stop_after_steps=4")
    expected = exported("parent")
    train(*settings, "model.init_from=parent", "train.max_steps=0")
    train(*parent)
    assert sorted(saved_steps("parent/checkpoints")) == [4, 12]
    assert_same_logits(exported("run"), expected)


def test_lora_on_some_layers_of_a_checkpoint_can_be_exported(train, settings):
    train(*settings, "model.init_from=seeded", "model.overrides.num_hidden_layers=1", "train.max_steps=0")
    assert_same_logits(exported("run"), AutoModelForCausalLM.from_pretrained("base", num_hidden_layers=1))


def test_an_adapter_for_a_checkpoint_needs_that_checkpoints_export(train, settings, capsys):
    train(*settings, "model.init_from=seeded", "train.max_steps=4")
    assert "is a checkpoint" in refusal_of(capsys, "run", "--adapter")
    train("run.dir=other", "train.max_steps=1")
    assert main(["export", "other", "--out=wrong"]) == 0
    assert "Name the right ones" in refusal_of(capsys, "run", "--adapter", "--base=wrong")
    assert_same_logits(exported("run", "--adapter", "--base=base"), exported("run"))


def test_an_adapter_for_a_changed_config_needs_a_base_with_that_config(train, settings, capsys):
    train(*settings, "model.overrides.rope_theta=77", "train.max_steps=4")
    assert "rope_theta is 77.0 in the run" in refusal_of(capsys, "run", "--adapter")
    config = Path(shutil.copytree("base", "changed"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 77.0}))
    assert_same_logits(exported("run", "--adapter", "--base=changed"), exported("run"))

    train(*settings, "run.dir=longer", "model.overrides.max_position_embeddings=999", "train.max_steps=4")
    assert_same_logits(exported("longer", "--adapter"), exported("longer"))
