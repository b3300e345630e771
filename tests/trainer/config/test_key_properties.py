"""What a key declares, and what follows from it."""

import json
from pathlib import Path

import pytest

from entrypoint.launch import peers
from entrypoint.stacks.receipts import job_settings
from tests.support.in_process import job_for
from trainer.config import load, sources
from trainer.config.schema import KEYS, PATHS, Config
from trainer.data.corpus import Corpus
from trainer.errors import InputError


def declare(monkeypatch, name, **properties):
    monkeypatch.setattr(KEYS[name], "metadata", KEYS[name].metadata | properties)


@pytest.mark.parametrize(
    ("declared", "derived"),
    [
        ("shapes_graphs", job_settings),
        ("same_on_nodes", peers._shared_settings),
        ("data_identity", lambda job: Corpus(job.config, job.shape.vocab_size).identity()),
    ],
)
def test_declaring_a_property_is_enough(small_config, monkeypatch, declared, derived):
    job = job_for(small_config, "run.max_restarts=7")
    assert "run.max_restarts" not in derived(job)
    declare(monkeypatch, "run.max_restarts", **{declared: True})
    assert derived(job)["run.max_restarts"] == 7


def test_a_key_that_joins_the_datas_identity_later_does_not_strand_old_runs(train, monkeypatch):
    train("train.stop_after_steps=1")
    declare(monkeypatch, "log.every_steps", data_identity=True)
    with pytest.raises(InputError, match="log.every_steps was 1, is 2"):
        train("log.every_steps=2")
    train("train.stop_after_steps=1")
    assert Path("run/checkpoints/step-00000002").exists()


def test_the_datas_identity_keeps_the_keys_of_format_1():
    [frozen, *_] = sorted((Path(__file__).parents[2] / "fixtures/format-1").rglob("step-*/manifest.json"))
    assert Config().select("data_identity").keys() >= json.loads(frozen.read_text())["data"].keys()


@pytest.mark.parametrize("name", PATHS)
def test_every_path_is_made_absolute_and_may_differ_between_nodes(name):
    Path("here").mkdir()
    value = load.load_config("test", sources.from_arguments([f"{name}=here"])).flat()[name]
    assert value in (str(Path.cwd() / "here"), [str(Path.cwd() / "here")])
    assert name not in Config().select("same_on_nodes")
