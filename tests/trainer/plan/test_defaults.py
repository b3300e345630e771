"""What a run gets where the user sets no mask, learning rate, warm-up, weight decay or length."""

import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support import faults
from tests.support.command import ROOT
from tests.support.documents import masked_data, some_documents, write_documents
from tests.support.examples import loss_by_example, loss_on, some_examples, write_examples
from tests.support.in_process import train_here
from tests.support.peer import peer_loss
from tests.support.small import MODEL, assert_same_curve, learnable_tokens, metrics, trained_steps, write_tokens
from tests.support.stages import stages
from trainer.checkpoint.locate import find_checkpoint
from trainer.errors import InputError
from trainer.job.device_kinds import DEVICE_KINDS

pytestmark = pytest.mark.heavy
HELD_OUT = some_examples(21, seed=2)
STILL = "optim.lr=0"  # The weights stay those of the base, so transformers knows each step's loss.


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    (folder / "config.json").write_text(json.dumps(MODEL))
    write_tokens(folder / "text", learnable_tokens(16 * 4 * 30 + 1, seed=0))
    write_examples(folder / "examples", some_examples(60, seed=1))
    write_examples(folder / "held-out", HELD_OUT)
    seeded = [f"model.config={folder}/config.json", f"data.path={folder}/text", f"run.dir={folder}/seeded"]
    train_here(None, *seeded, "data.seq_len=16", "train.max_steps=0", "parallel.device=cpu")
    assert main(["export", f"{folder}/seeded", f"--out={folder}/base"]) == 0
    return folder


@pytest.fixture
def bare(files):
    """Returns the fewest settings that a job needs."""

    def bare(data, weights=True):
        model = f"model.init_from={files}/base" if weights else f"model.config={files}/config.json"
        sizes = ["data.seq_len=16", "train.global_batch_size=4", "train.micro_batch_size=4"]
        return [model, f"data.path={files / data}", "run.dir=run", "parallel.device=cpu", *sizes]

    return bare


@pytest.fixture
def peer(files):
    return AutoModelForCausalLM.from_pretrained(files / "base")


@pytest.fixture
def batches(monkeypatch):
    found = []
    faults.before_step(lambda _step, _module, batch: found.append(batch), monkeypatch.setattr)
    return found


@pytest.fixture
def no_mask_on_this_device(monkeypatch):
    monkeypatch.setitem(DEVICE_KINDS, "cpu", dataclasses.replace(DEVICE_KINDS["cpu"], has_document_mask=False))


def stored(run="run"):
    return find_checkpoint(run).manifest.config


def recipe(name):
    return yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())


def planned(capsys, *arguments):
    capsys.readouterr()
    assert main(["plan", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def losses_by(loss_of, peer, batches):
    return [loss_of(peer, batch.tokens.flatten(0, 1), batch.labels.flatten(0, 1)).item() for batch in batches]


def losses(run="run"):
    return [record["loss"] for record in trained_steps(run)]


class TestTheMask:
    def test_packed_examples_have_the_losses_of_transformers_on_each_alone(self, bare, files, peer, batches, capsys):
        train_here(None, *bare("examples"), STILL, f"data.val_path={files}/held-out")
        assert any(batch.starts.any() for batch in batches)
        assert losses() == pytest.approx(losses_by(loss_by_example, peer, batches), abs=1e-5)
        assert metrics()[-1]["val_loss"] == pytest.approx(loss_on(peer, HELD_OUT).item(), abs=1e-5)
        assert "warning" not in capsys.readouterr().err

    def test_a_device_that_cannot_mask_gets_one_example_in_a_sample(self, bare, peer, batches, no_mask_on_this_device):
        train_here(None, *bare("examples"), STILL)
        assert len(batches) == 3 * 60 // 4 and all(batch.starts is None for batch in batches)
        assert losses() == pytest.approx(losses_by(loss_by_example, peer, batches), abs=1e-5)

    def test_such_a_run_goes_on_alike_on_a_device_that_can(self, bare, monkeypatch):
        with monkeypatch.context() as patches:
            patches.setitem(DEVICE_KINDS, "cpu", dataclasses.replace(DEVICE_KINDS["cpu"], has_document_mask=False))
            train_here(None, *bare("examples"), "train.max_steps=6", "run.dir=whole")
            train_here(None, *bare("examples"), "train.max_steps=6", "train.stop_after_steps=3")
        train_here(None, *bare("examples"))
        assert_same_curve("run", "whole", tolerance=0)

    def test_only_the_stages_with_examples_get_it(self, bare, files, peer, batches):
        entries = [{"after_step": 2, "data.path": f"{files}/examples"}, {"after_step": 4, "data.path": f"{files}/text"}]
        settings = [*bare("text"), STILL, "train.max_steps=6", f"data.val_path={files}/held-out", stages(*entries)]
        for _ in range(2):
            train_here(None, *settings, "train.stop_after_steps=3", "eval.every_steps=1")
        expected = losses_by(peer_loss, peer, batches[:2]) + losses_by(loss_by_example, peer, batches[2:4])
        assert losses() == pytest.approx(expected + losses_by(peer_loss, peer, batches[4:]), abs=1e-5)
        held_out = [record["val_loss"] for record in metrics()]
        assert held_out == pytest.approx([loss_on(peer, HELD_OUT).item()] * 7, abs=1e-5)

    @pytest.mark.parametrize("model", ["base", "seeded"])
    def test_eval_keeps_examples_apart_unless_it_is_asked_not_to(self, files, peer, model, capsys):
        def evaluated(*settings):
            data = [f"data.val_path={files}/held-out", "data.seq_len=16"]
            assert main(["eval", str(files / model), "--json", *data, *settings]) == 0
            return json.loads(capsys.readouterr().out)["val_loss"]

        expected = pytest.approx(loss_on(peer, HELD_OUT).item(), abs=1e-5)
        assert evaluated() == expected and evaluated("eval.max_samples=100") == expected
        assert evaluated("data.document_mask=false") != expected

    def test_a_branch_on_other_text_keeps_a_mask_that_was_asked_for(self, bare, tmp_path):
        train_here(None, *bare("text"), *masked_data(tmp_path), "run.dir=parent", "train.max_steps=2")
        other = write_documents("other", some_documents(50, seed=9))
        branch = ["checkpoint.resume=parent/checkpoints/step-00000002", "train.max_steps=3"]
        train_here(None, *bare("text"), f"data.path={other}", *branch)
        assert stored()["data.document_mask"] is True

    def test_a_plan_counts_it(self, bare, capsys):
        assert planned(capsys, *bare("examples"))["config"]["data.document_mask"] is True
        assert planned(capsys, *bare("text"))["config"]["data.document_mask"] == "auto"


class TestTheRateAndTheLength:
    @pytest.mark.parametrize(
        ("data", "weights", "settings", "name", "steps"),
        [
            ("text", False, [], "llama3.1-8b-trn1", 1000),
            ("text", True, [], "llama3.1-8b-continue-trn1", 30),
            ("examples", True, [], "llama3.1-8b-finetune-trn1", None),
            ("examples", True, ["lora.rank=2"], "llama3.1-8b-lora-trn1", None),
        ],
    )
    def test_each_job_gets_the_values_of_its_recipe(self, bare, data, weights, settings, name, steps, capsys):
        plan = planned(capsys, *bare(data, weights), *settings)
        train_here(None, *bare(data, weights), *settings, "train.stop_after_steps=1")
        config = stored()
        wanted = recipe(name)
        assert config["optim.lr"] == float(wanted["optim"]["lr"])
        assert config["optim.weight_decay"] == wanted["optim"].get("weight_decay", 0.1)
        assert config["train.epochs"] == wanted["train"].get("epochs")
        assert config["optim.warmup_steps"] == min(wanted["optim"]["warmup_steps"], config["train.max_steps"] // 10)
        assert steps in (None, config["train.max_steps"])
        assert plan["config"] == config | {"train.stop_after_steps": None, "checkpoint.grace_s": mock.ANY}
        assert f"optim.lr={config['optim.lr']}" in plan["choices"] and plan["choices"] in capsys.readouterr().out

    def test_a_run_with_the_chosen_values_spelled_out_is_the_same_run(self, bare):
        train_here(None, *bare("examples"))
        spelled = ["optim.lr=2e-5", "optim.weight_decay=0", "train.epochs=3", "data.document_mask=true"]
        train_here(None, *bare("examples"), *spelled, f"optim.warmup_steps={len(metrics()) // 10}", "run.dir=spelled")
        assert_same_curve("run", "spelled", tolerance=0)

    def test_a_resume_keeps_the_values_that_it_does_not_set(self, bare):
        own = ["optim.lr=0.01", "optim.min_lr=0", "optim.warmup_steps=2", "optim.weight_decay=0.5", "train.max_steps=8"]
        train_here(None, *bare("text"), *own, "run.dir=whole")
        train_here(None, *bare("text"), *own, "train.stop_after_steps=4")
        train_here(None, *bare("text"), "optim.lr=0.01", "train.stop_after_steps=2")
        train_here(None, *bare("text"))
        assert_same_curve("run", "whole", tolerance=0)

    def test_a_branch_from_text_to_examples_is_fine_tuning(self, bare, capsys):
        train_here(None, *bare("text", weights=False), "train.stop_after_steps=4", "run.dir=parent")
        capsys.readouterr()
        train_here(None, *bare("examples", weights=False), "checkpoint.resume=parent/checkpoints/step-00000004")
        assert "warning" not in capsys.readouterr().err
        rates = [record["lr"] for record in metrics()[4:]]
        assert max(rates) == 2e-5 and rates[0] < 2e-5 and stored()["data.document_mask"] and len(rates) < 45

    def test_data_that_fills_hardly_a_step_draws_advice(self, bare, capsys):
        assert main(["plan", *bare("examples"), "data.seq_len=2048"]) == 0
        assert "warning: The run ends at step 1, because the data is small" in capsys.readouterr().err

    def test_a_resume_warns_of_a_higher_rate_and_of_weights_that_it_does_not_read(self, bare, files, capsys):
        train_here(None, *bare("text"), "train.stop_after_steps=4")
        train_here(None, *bare("text"), "train.stop_after_steps=1", "optim.lr=1e-3", f"model.init_from={files}/seeded")
        errors = capsys.readouterr().err
        assert "since optim.lr was 1.5e-05 and is now 0.001" in errors and f"does not read {files}/seeded" in errors

    def test_examples_with_a_stage_that_changes_the_data_need_a_length(self, bare):
        with pytest.raises(InputError, match=r"A stage changes train\.global_batch_size.*Set train\.max_steps"):
            train_here(None, *bare("examples"), stages({"after_step": 2, "train.global_batch_size": 8}))

    def test_a_stage_beyond_the_chosen_length_draws_a_warning(self, bare, capsys):
        train_here(None, *bare("examples"), stages({"after_step": 5000, "optim.lr": 1e-5}), "train.stop_after_steps=1")
        assert "so no stage after step 5000 begins" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("name", "settings", "like"),
        [
            ("llama3.1-8b-trn2", ["model.init_from=meta-llama/Llama-3.1-8B"], "llama3.1-8b-continue-trn1"),
            ("llama3.1-8b-stages-trn1", ["model.init_from=meta-llama/Llama-3.1-8B"], "llama3.1-8b-continue-trn1"),
            ("llama3.1-8b-finetune-trn1", ["lora.rank=16"], "llama3.1-8b-lora-trn1"),
            ("llama3.1-8b-continue-trn1", ["model.init_from=null"], "llama3.1-8b-trn1"),
            ("llama3.1-70b-trn1", [], "llama3.1-70b-trn1"),
        ],
    )
    def test_a_recipe_keeps_its_rate_only_for_its_own_job(self, name, settings, like, capsys):
        config = planned(capsys, f"--config={name}", *settings, "model.config=llama3.1-8b")["config"]
        assert config["optim.lr"] == float(recipe(like)["optim"]["lr"])

    def test_the_users_own_file_keeps_its_rate(self, small_config, files, capsys):
        assert (
            planned(capsys, f"--config={small_config}", f"model.init_from={files}/base")["config"]["optim.lr"] == 0.01
        )

    def test_a_launch_file_carries_a_rate_that_was_set_and_leaves_the_others_to_the_job(self, bare, capsys):
        assert main(["render", "docker", *bare("examples"), "optim.lr=3e-4"]) == 0
        script = capsys.readouterr().out
        assert "optim.lr=0.0003" in script and "max_steps" not in script and "document_mask" not in script


@pytest.mark.parametrize("name", ["scratch", "continued", "fine-tuned", "lora", "branch"])
def test_a_run_that_relied_on_the_defaults_of_0_2_0_goes_on_with_its_own_losses(name):
    """That release wrote these runs, and the losses of each without a stop. Never make them anew."""
    shutil.copytree(ROOT / "tests/fixtures/defaults-0.2.0", ".", dirs_exist_ok=True)
    settings = json.loads(Path("settings.json").read_text())[name]
    for _ in range(2):  # The second start goes on from a checkpoint of this release.
        train_here(None, *settings, f"run.dir={name}", "train.stop_after_steps=2")
    assert len(metrics(name)) == len(metrics(ROOT / "tests/fixtures/defaults-0.2.0" / name)) + 4
    assert_same_curve(name, f"unbroken/{name}", tolerance=1e-5)
    rates = [record["lr"] for record in metrics(name)]
    assert rates == [record["lr"] for record in metrics(f"unbroken/{name}")]
