"""train.only, lora.also_train and new tokens on the real NxD."""

import pytest

from tests.neuron.simulation import NEURON, needs_nxd, simulated
from tests.support.embedding_runs import check_also_train, check_new_tokens, check_only_embeddings
from tests.support.embeddings import TIED

pytestmark = [*needs_nxd, pytest.mark.usefixtures("forked")]


@pytest.mark.parametrize("model", [[], [TIED]])
def test_train_only_follows_a_plain_loop(start, train, monkeypatch, model):
    check_only_embeddings(start, train, monkeypatch, ["tp=2", "pp=2 tp=2", "tp=4"], model, NEURON, env=simulated())


@pytest.mark.parametrize("model", [[], [TIED]])
def test_also_train_follows_peft(start, train, monkeypatch, tmp_path, model):
    check_also_train(start, train, monkeypatch, tmp_path, ["tp=2", "pp=2 tp=2"], model, NEURON, env=simulated())


def test_new_tokens_begin_as_in_one_process(start, train):
    check_new_tokens(start, train, "tp=2", tied=False, backend=NEURON, env=simulated())
