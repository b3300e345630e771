"""A run with Muon in one process: its state, its resumes, and what is refused."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support import faults
from tests.support.command import ROOT
from tests.support.in_process import job_for, train_here
from tests.support.muon import MUON
from tests.support.small import assert_same_curve, learnable_tokens, metrics, saved_steps, stored_tensors, write_tokens
from trainer.errors import InputError, Status
from trainer.runs.folder import RunFolder

LAST = "run/checkpoints/step-00000012"


def test_a_checkpoint_has_one_momentum_for_each_matrix_of_a_block_and_exports_as_any_other(train, small_config):
    train(MUON)
    stored = stored_tensors(LAST)
    assert main(["export", "run", "--out=exported"]) == 0
    weights = dict(AutoModelForCausalLM.from_pretrained("exported").named_parameters())
    expected = set(weights)
    for name, weight in weights.items():
        assert torch.equal(weight, stored[name])
        kinds = ["momentum_buffer"] if name.endswith("_proj.weight") else ["exp_avg", "exp_avg_sq"]
        expected |= {f"optimizer.{kind}.{name}" for kind in kinds}
    assert stored.keys() == expected
    assert "with Muon" in Path("exported/README.md").read_text()
    assert job_for(small_config, MUON).checkpoint_bytes == sum(tensor.nbytes for tensor in stored.values())


def test_the_model_card_does_not_name_muon_if_it_has_updated_nothing(train):
    train("run.dir=base", "train.max_steps=1")
    train(MUON, "model.config=null", "model.init_from=base", "train.only=embeddings", "train.max_steps=1")
    assert main(["export", "run", "--out=exported"]) == 0
    assert "Muon" not in Path("exported/README.md").read_text()


@pytest.mark.parametrize(("first", "second"), [("adamw", "muon"), ("muon", "adamw")])
def test_another_optimizer_is_refused_at_a_resume_and_a_branch_with_a_way_that_works(train, first, second):
    train(f"optim.name={first}", "train.stop_after_steps=4")
    checkpoint = "run/checkpoints/step-00000004"
    with pytest.raises(InputError, match=f"optim.name is {second}, but .* holds the state of {first}"):
        train(f"optim.name={second}", "run.dir=branch", f"checkpoint.resume={checkpoint}")
    with pytest.raises(InputError, match=f"To go on from it, set optim.name={first}") as refusal:
        train(f"optim.name={second}")
    assert saved_steps() == [4]
    assert len(metrics()) == 4

    way = re.search(r"its weights: (.*?), with no", str(refusal.value))[1].split()
    assert train(*way, "train.max_steps=0") == Status.DONE
    begun = stored_tensors("NEW_FOLDER/checkpoints/step-00000000")
    for name, weight in stored_tensors(checkpoint).items():
        if not name.startswith("optimizer."):
            assert torch.equal(begun[name], weight)


def test_plan_refuses_it_too_so_nothing_is_compiled_in_vain(train, small_config, capsys):
    train(MUON, "train.stop_after_steps=1")
    assert main(["plan", f"--config={small_config}", "run.dir=run"]) == 2
    assert "set optim.name=muon" in capsys.readouterr().err


def test_doctor_refuses_it_too_although_the_data_would_have_to_be_copied(train, small_config, capsys):
    train(MUON, "train.stop_after_steps=1")
    assert main(["doctor", "--config=tiny", "run.dir=run"]) != 0
    assert "set optim.name=muon" in capsys.readouterr().out


def test_precompiling_reaches_muon_although_the_last_stage_trains_only_the_embeddings(small_config):
    job = job_for(small_config, MUON, "stages=[{after_step: 6, train.only: embeddings}]")
    assert [workload.updates_all for workload in job.distinct_workloads()] == [True]


def test_lora_is_refused(small_config):
    with pytest.raises(InputError, match="LoRA freezes the matrices that Muon updates"):
        job_for(small_config, MUON, "lora.rank=4", "model.init_from=somewhere")


def test_only_a_start_from_weights_that_muon_has_not_trained_is_warned_of(train, unbroken, capsys):
    train(MUON, "train.max_steps=1")
    train(MUON, "train.max_steps=1", "run.dir=longer", "model.init_from=run")
    assert "worse model" not in capsys.readouterr().err
    train(MUON, "train.max_steps=1", "run.dir=tuned", f"model.init_from={unbroken}")
    assert "Muon is reported to give a worse model" in capsys.readouterr().err


def test_a_rollback_brings_back_the_momentum_of_its_checkpoint(train, monkeypatch):
    """The reference never takes the discarded steps: it is a new start from the same checkpoint and decision."""
    data = write_tokens("tokens", learnable_tokens(16 * 4000 + 1, seed=3))
    settings = [MUON, f"data.path={data}", "train.global_batch_size=4", "train.max_steps=52", "eval.every_steps=0"]
    settings += ["checkpoint.every_steps=40", "optim.schedule=constant"]
    with monkeypatch.context() as patches:
        faults.high_loss(range(43, 47), patches.setattr)
        train(*settings, "train.on_spike=rollback")
    [rollback] = [event for event in RunFolder("run").events() if event["event"] == "rollback"]
    assert rollback["to_step"] == 40

    train(*settings, "run.dir=by-hand", "train.stop_after_steps=40")
    assert main(["rollback", "by-hand", "--to=40", f"--skip-steps={rollback['skip_steps']}"]) == 0
    train(*settings, "run.dir=by-hand")
    assert_same_curve("run", "by-hand", tolerance=0)


def test_a_run_that_release_0_3_0_wrote_with_muon_continues_as_it_did_then():
    """Never make the fixture anew."""
    shutil.copytree(ROOT / "tests/fixtures/muon-0.3.0", ".", dirs_exist_ok=True)
    train_here(None, *json.loads(Path("settings.json").read_text()), "run.dir=run")
    assert_same_curve("run", "unbroken", tolerance=1e-4)
