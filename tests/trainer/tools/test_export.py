import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrypoint.cli import main
from tests.support import faults
from tests.support.in_process import train_here
from tests.support.small import learnable_tokens, stored_tensors, write_tokens
from tests.support.stages import stages
from trainer.checkpoint.locate import find_checkpoint
from trainer.tools.export import export


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_loads_the_export_whole(train, tied):
    train("train.max_steps=2", "model.overrides.num_hidden_layers=3", f"model.overrides.tie_word_embeddings={tied}")
    export(find_checkpoint("run"), Path("out"), max_file_bytes=20_000)
    peer, report = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert len(list(Path("out").glob("*.safetensors"))) > 3
    stored = stored_tensors("run/checkpoints/step-00000002")
    assert all(torch.equal(weight, stored[name]) for name, weight in peer.named_parameters())
    rope = getattr(peer.config, "rope_parameters", None) or vars(peer.config) | peer.config.rope_scaling
    assert (rope["rope_theta"], rope["rope_type"], rope["factor"]) == (100, "llama3", 8)


def test_an_import_exported_untrained_is_unchanged(train, unbroken):
    assert main(["export", str(unbroken), "--out", "first", "--dtype", "bf16"]) == 0
    train("model.init_from=first", "train.max_steps=0")
    assert main(["export", "run", "--out", "second", "--dtype", "bf16"]) == 0
    for name in ("model.safetensors", "config.json"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()


def test_the_datas_tokenizer_travels_to_the_export():
    train_here("tiny", "train.max_steps=1")
    Path("runs/tiny/checkpoints").rename("moved")
    assert main(["export", "moved", "--out", "out"]) == 0
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert tokenizer("né")["input_ids"] == [256, *"né".encode()]
    assert tokenizer.eos_token_id == json.loads(Path("out/config.json").read_text())["eos_token_id"] == 257


def test_export_overwrites_nothing_and_names_a_missing_run(unbroken, capsys):
    Path("out").mkdir()
    Path("out/mine").write_text("precious")
    assert main(["export", str(unbroken), "--out", "out"]) == 2
    assert main(["export", "nowhere", "--out", "other"]) == 2
    assert [path.name for path in Path("out").iterdir()] == ["mine"]
    assert "no checkpoint in" in capsys.readouterr().err


def test_an_average_is_the_mean_of_the_separate_exports(unbroken, capsys):
    def exported(name, *arguments):
        assert main(["export", *map(str, arguments), f"--out={name}"]) == 0
        return load_file(f"{name}/model.safetensors")

    singles = [exported(step, unbroken / f"checkpoints/step-{step:08d}") for step in (4, 8, 12)]
    for name, arguments, parts in [
        ("all", [unbroken, "--average-last=3"], singles),
        ("early", [unbroken / "checkpoints/step-00000008", "--average-last=2"], singles[:2]),
    ]:
        mean = {key: torch.stack([part[key] for part in parts]).double().mean(0).float() for key in parts[0]}
        torch.testing.assert_close(exported(name, *arguments), mean, rtol=0, atol=2e-7)
    assert main(["export", str(unbroken), "--average-last=4", "--out=more"]) == 2
    assert "has only 3 up to step 12" in capsys.readouterr().err


def test_an_average_leaves_out_the_checkpoints_from_a_spike(train, monkeypatch, capsys):
    faults.high_loss(range(39, 52), monkeypatch.setattr)  # At step 40 the rise is too young to be called a spike.
    tokens = write_tokens("tokens", learnable_tokens(16 * 4000 + 1, seed=3))
    batch = ["train.global_batch_size=4", "train.micro_batch_size=4", "optim.schedule=constant", "eval.every_steps=0"]
    train(f"data.path={tokens}", *batch, "train.max_steps=50", "checkpoint.every_steps=10", "checkpoint.keep=9")
    for count, steps in [(2, (20, 30)), (5, (10, 20, 30))]:
        capsys.readouterr()
        assert main(["export", "run", f"--average-last={count}", f"--out={count}"]) == 0
        assert "during a spike of the loss: 40, 50." in capsys.readouterr().out
        parts = [stored_tensors(f"run/checkpoints/step-{step:08d}") for step in steps]
        for name, weight in load_file(f"{count}/model.safetensors").items():
            torch.testing.assert_close(weight, torch.stack([part[name] for part in parts]).mean(0))


def test_an_average_across_a_change_of_rope_is_refused(train, capsys):
    train(stages({"after_step": 8, "model.overrides": {"rope_theta": 900.0}}))
    assert main(["export", "run", "--average-last=2", "--out=out"]) == 2
    assert "Step 8 has other RoPE settings than step 12" in capsys.readouterr().err
