"""train.only, lora.also_train and new tokens on four ranks."""

import pytest

from tests.support.embedding_runs import check_also_train, check_new_tokens, check_only_embeddings
from tests.support.embeddings import TIED

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked")]


@pytest.mark.parametrize("model", [[], [TIED]])
def test_train_only_follows_a_plain_loop(start, train, monkeypatch, model):
    check_only_embeddings(start, train, monkeypatch, ["tp=2", "pp=2 tp=2", "cp=2 replicas=2"], model)


@pytest.mark.parametrize("model", [[], [TIED]])
def test_also_train_follows_peft(start, train, monkeypatch, tmp_path, model):
    check_also_train(start, train, monkeypatch, tmp_path, ["tp=2", "pp=2"], model)


@pytest.mark.parametrize(
    ("layout", "tied", "more"), [("tp=2", False, []), ("pp=2 cp=2", True, ["lora.rank=2", "data.document_mask=true"])]
)
def test_new_tokens_begin_alike_on_any_layout(start, train, layout, tied, more):
    check_new_tokens(start, train, layout, tied, more)
