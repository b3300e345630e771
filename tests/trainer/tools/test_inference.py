import json
import math
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrypoint.cli import main
from tests.support.in_process import train_here
from tests.support.small import metrics


@pytest.fixture
def say(capsys):
    def say(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return say


def test_eval_gives_the_runs_own_val_loss_for_the_run_and_for_its_export(say, unbroken, small_config):
    say("export", unbroken, "--out=out")
    held_out = [f"data.val_path={Path(small_config).with_name('val')}", "data.seq_len=16"]
    loss = metrics(unbroken)[-1]["val_loss"]
    for arguments in ([unbroken], ["out", *held_out]):
        result = json.loads(say("eval", *arguments, "--json"))
        expected = {"val_loss": loss, "perplexity": math.exp(loss), "tokens": 7 * 16}
        assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert main(["eval", "out"]) == main(["generate", "out"]) == 2


def test_greedy_text_equals_that_of_transformers_and_sampling_follows_its_seed(say):
    train_here("tiny", "run.dir=run", "train.max_steps=30", "train.global_batch_size=4")
    say("export", "run", "--out=out")
    tokenizer = AutoTokenizer.from_pretrained("out")
    prompt = tokenizer("The ", return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained("out").generate(**prompt, max_new_tokens=20, do_sample=False)
    for model in ("run", "out"):
        text = say("generate", model, "--prompt=The ", "--max-tokens=20", "--temperature=0")
        assert text == tokenizer.decode(ids[0], skip_special_tokens=True) + "\n"
    assert (
        say("generate", "run", "--seed=1") == say("generate", "run", "--seed=1") != say("generate", "run", "--seed=2")
    )


def test_eval_refuses_data_that_the_run_trained_on(unbroken, capsys):
    assert main(["eval", str(unbroken), "data.val_path=", "data.val_fraction=0.1"]) == 2
    assert "has trained on all parts of" in capsys.readouterr().err
