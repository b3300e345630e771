"""model.init_from with a run of our own, and with a larger vocabulary."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support.published import write_model
from tests.support.small import VOCAB, trained_steps
from trainer.errors import InputError
from trainer.model.config_keys import shape_from_hf
from trainer.model.growth import GrownWeights, mean_rows
from trainer.model.partition import Tile
from trainer.model.weights import PretrainedWeights


def losses(run):
    return [(record["step"], record["loss"]) for record in trained_steps(run)]


def test_a_run_or_a_checkpoint_gives_what_its_export_gives_and_a_resume_does_without_it(train, unbroken, capsys):
    shutil.copytree(unbroken, "parent")
    assert main(["export", "parent", "--out=model"]) == 0
    train("model.init_from=model", "run.dir=expected", "train.max_steps=3")
    for run, origin in enumerate(["parent", "parent/checkpoints", max(Path("parent/checkpoints").glob("step-*"))]):
        train(f"model.init_from={origin}", f"run.dir={run}", "train.max_steps=3", "train.stop_after_steps=2")
        assert losses(str(run)) == losses("expected")[:2]
    capsys.readouterr()
    assert main(["plan", "--config=tiny", "model.init_from=parent", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["model"]["vocab_size"] == VOCAB
    shutil.rmtree("parent")
    train("model.init_from=parent", "run.dir=0", "train.max_steps=3")
    assert losses("0") == losses("expected")


def test_a_run_in_s3_is_read_there(train, s3):
    train("train.max_steps=1", "run.dir=parent", f"checkpoint.dir={s3.url}/parent")
    train(f"model.init_from={s3.url}/parent", "train.max_steps=0")
    for run in ("parent", "run"):
        assert main(["export", run, f"--out={run}-model"]) == 0
    assert Path("parent-model/model.safetensors").read_bytes() == Path("run-model/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("override", "message"),
    [("tie_word_embeddings=true", "holds lm_head.weight"), ("intermediate_size=8", "gate_proj.weight has the shape")],
)
def test_a_run_of_another_shape_is_refused(train, unbroken, override, message):
    with pytest.raises(InputError, match=message):
        train(f"model.init_from={unbroken}", f"model.overrides.{override}")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("origin", ["model", "parent"])
def test_a_larger_vocabulary_grows_as_in_transformers(train, tied, origin):
    train("train.max_steps=2", "run.dir=parent", f"model.overrides.tie_word_embeddings={tied}")
    assert main(["export", "parent", "--out=model"]) == 0
    train(f"model.init_from={origin}", f"model.overrides.vocab_size={VOCAB + 7}", "train.max_steps=0")
    assert main(["export", "run", "--out=grown"]) == 0
    peer = AutoModelForCausalLM.from_pretrained("model")
    peer.resize_token_embeddings(VOCAB + 7)
    for name, values in load_file("grown/model.safetensors").items():
        assert torch.equal(values[:VOCAB], peer.state_dict()[name][:VOCAB])
        torch.testing.assert_close(values, peer.state_dict()[name], atol=2e-5, rtol=0)


@pytest.mark.parametrize("cut", [100, 260, 263])
def test_any_split_into_tiles_grows_the_same_rows(cut):
    model = write_model("m")
    shape = shape_from_hf(model.config.to_dict() | {"vocab_size": 270}, "m")
    stored, head = PretrainedWeights(shape, Path("m"), may_grow=True), torch.empty(270, 16)
    whole = Tile("lm_head.weight", (0, 0), head)
    GrownWeights(stored, 260, mean_rows(stored, shape, 260)).fill([whole.rows(0, cut), whole.rows(cut, 270)])
    old = model.lm_head.weight.detach()
    torch.testing.assert_close(head, torch.cat([old, old.mean(0).expand(10, 16)]))
