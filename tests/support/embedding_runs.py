"""Runs that treat the embedding and the head apart, through several layouts of either backend."""

import pytest
import torch

from tests.support.axes import pass_through
from tests.support.embeddings import BOTH, ONLY_EMBEDDINGS_IN, WARMING_UP
from tests.support.examples import lora_run
from tests.support.lora_peer import assert_follows_peft, one_process_with_lora
from tests.support.new_language import prepare_languages, write_base_model
from tests.support.peer import assert_follows_transformers, one_process
from tests.support.small import assert_same_curve, metrics, stored_tensors


def check_only_embeddings(start, train, monkeypatch, layouts, model, backend=(), **options):
    """Each of the three layouts runs four steps, so each goes through a change of the weights that train."""
    settings = [*WARMING_UP, *model]
    peer, batches = one_process(train, monkeypatch, *settings)
    pass_through(start, [f"{each} train.stop_after_steps=4" for each in layouts], *settings, *backend, **options)
    assert_follows_transformers(peer, batches, steps=12, only_embeddings_in=ONLY_EMBEDDINGS_IN, always_clips=False)


def check_also_train(start, train, monkeypatch, folder, layouts, model, backend=(), **options):
    """Each of the two layouts runs ten steps."""
    settings = lora_run(train, folder, BOTH, *model)
    peer, batches = one_process_with_lora(train, monkeypatch, *settings)
    pass_through(start, [f"{each} train.stop_after_steps=10" for each in layouts], *settings, *backend, **options)
    assert_follows_peft(peer, batches)


def check_new_tokens(start, train, layout, tied, more=(), backend=(), **options):
    """The new rows and the base model's scores are those of one process."""
    write_base_model(tie_word_embeddings=tied)
    settings = [*prepare_languages(), "train.max_steps=2", *more]
    train(*settings, "run.dir=alone")
    pass_through(start, [layout], *settings, *backend, **options)
    assert_same_curve("run", "alone")
    for name, change in metrics("alone")[0]["changes"].items():
        assert metrics()[0]["changes"][name] == pytest.approx(change, abs=1e-4)
    ours, expected = (stored_tensors(f"{run}/checkpoints/step-00000002") for run in ("run", "alone"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
