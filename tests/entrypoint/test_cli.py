import json
import re
import subprocess
import sys

import pytest

from entrypoint.cli import main
from tests.support.command import trainer
from trainer.config.sources import recipes


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["train", "--help"], 0),
        (["plan", "--config", "llama3.1-8b-trn1"], 0),
        ([], 2),
        (["--config", "tiny", "optim.lr=fast"], 2),
        (["--config", "tiny", "parallel.tp=4"], 2),
        (["--config", "tiny", "data.path=missing"], 2),
        (["export", "missing", "--out", "out"], 2),
    ],
)
def test_help_plans_and_config_errors_never_import_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "entrypoint", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = re.findall(r"\|\s+(\S+)$", result.stderr, re.MULTILINE)
    assert result.returncode == status
    assert "entrypoint.cli" in imported and "torch" not in imported


@pytest.mark.parametrize("arguments", [[], ["train"], ["train.max_steps=3"]])
def test_with_no_config_the_recipes_are_listed(arguments, tmp_path):
    output = trainer(*arguments, status=2)
    assert all(name in output for name in ("tiny", "llama3.1-8b-trn1", "llama2-7b-trn1", "llama3.1-8b-gpu"))
    assert not list(tmp_path.iterdir())


def test_another_program_is_run_as_given():
    assert trainer("sh", "-c", 'echo "$0"; exit 7', "a  b=$c", status=7) == "a  b=$c\n"


def test_a_mistyped_command_or_recipe_gets_a_suggestion():
    assert "Did you mean prepare?" in trainer("prepar", status=2)
    assert "Did you mean llama3.1-8b-trn1?" in trainer("--config", "llama31-8b-trn1", status=2)


def test_a_trainium_recipe_names_the_missing_devices():
    output = trainer("--config", "llama3.1-8b-trn1", status=2)
    assert all(f"--device /dev/neuron{number}" in output for number in range(16))


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_has_a_plan(recipe, capsys):
    assert main(["plan", "--json", "--config", recipe]) == 0
    plan = json.loads(capsys.readouterr().out)
    layout, config = plan["layout"], plan["config"]
    assert layout["dp"] * layout["accumulation"] * config["train.micro_batch_size"] == config["train.global_batch_size"]
    assert f"--nproc-per-node={layout['procs_per_node']}" in plan["command"]
    assert plan["fits"] is not False
    less = {"selective": "none", "full": "selective"}.get(config["train.recompute"])
    follows_aws = recipe == "llama3.1-8b-trn2-native"  # None of AWS's recipes for TorchNeuron does without recompute.
    if less and not follows_aws:  # It is needed, or nearly.
        assert main(["plan", "--json", "--config", recipe, f"train.recompute={less}"]) == 0
        assert json.loads(capsys.readouterr().out)["memory_bytes"]["total"] > 0.85 * plan["device_bytes"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["frobnicate"],
        ["--config=banana"],
        ["train.foo=1"],
        ["data.workers=2"],
        ["optim.schedule=zigzag"],
        ["parallel.instance_type=m5.large"],
    ],
)
def test_no_hint_is_given_where_nothing_is_close(arguments, capsys):
    assert main(arguments if arguments == ["frobnicate"] else ["plan", "--config=tiny", *arguments]) == 2
    assert "Did you mean" not in capsys.readouterr().err
