"""Examples and LoRA on four ranks, through changing layouts."""

import pytest

from tests.support.adapters import write_adapter
from tests.support.axes import FIVE_LAYERS, pass_through
from tests.support.examples import (
    example_data,
    lora_run,
    loss_by_example,
)
from tests.support.lora_peer import assert_follows_peft, one_process_with_lora
from tests.support.peer import assert_follows_transformers, one_process
from tests.support.small import assert_same_curve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]


def test_packed_examples_follow_transformers_on_each_alone(start, train, monkeypatch, tmp_path):
    settings = [*FIVE_LAYERS, *example_data(tmp_path), "train.max_steps=6"]
    peer, batches = one_process(train, monkeypatch, *settings)
    pass_through(start, ["tp=2", "pp=2 tp=2", "pp=2 cp=2"], *settings)
    assert_follows_transformers(peer, batches, steps=6, loss_of=loss_by_example)
    assert_same_curve("run", "alone")


def test_lora_follows_peft(start, train, monkeypatch, tmp_path):
    settings = lora_run(train, tmp_path, *FIVE_LAYERS)
    peer, batches = one_process_with_lora(train, monkeypatch, *settings)
    layouts = ["tp=1", "tp=2 train.recompute=full", "pp=2 virtual_stages=2", "pp=2 tp=2", "cp=2 replicas=2"]
    pass_through(start, [f"{layout} train.stop_after_steps=4" for layout in layouts], *settings)
    assert_follows_peft(peer, batches)
    assert_same_curve("run", "alone")


@pytest.mark.parametrize("saved", [None, ["lm_head", "norm"]])
def test_an_adapter_is_continued_or_merged_alike_on_any_layout(start, train, tmp_path, saved):
    settings = [*lora_run(train, tmp_path, "train.max_steps=4"), "model.init_from=adapter", "lora.rank=4"]
    write_adapter("adapter", modules_to_save=saved)
    train(*settings, "run.dir=alone")
    pass_through(start, ["tp=2", "pp=2"], *settings)
    assert_same_curve("run", "alone")


def test_lora_in_bf16_stays_near_fp32(start, train, tmp_path):
    settings = lora_run(train, tmp_path, "train.max_steps=4")
    train(*settings, "run.dir=alone")
    pass_through(start, ["tp=2", "pp=2"], *settings, "train.precision=bf16")
    assert_same_curve("run", "alone", tolerance=0.03)
