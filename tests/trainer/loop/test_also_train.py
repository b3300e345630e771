"""lora.also_train on one rank, against PEFT's modules_to_save."""

import json
import shutil

import peft
import pytest
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from entrypoint.planning.memory import memory_needed
from tests.support import faults
from tests.support.adapters import assert_same_logits, write_adapter
from tests.support.embeddings import BOTH, ONLY_EMBEDDINGS_IN, TIED, WARMING_UP
from tests.support.examples import lora_run
from tests.support.in_process import job_for
from tests.support.lora_peer import assert_follows_peft, one_process_with_lora
from tests.support.new_language import prepare_languages, write_base_model
from tests.support.small import metrics
from trainer.checkpoint.locate import find_checkpoint

CASES = [[BOTH], [BOTH, TIED], ["lora.also_train=lm_head"], ["lora.also_train=embed_tokens"]]


def assert_both_exports_agree(run="run"):
    for name, flags in {"merged": [], "adapter": ["--adapter"]}.items():
        assert main(["export", run, f"--out={name}", *flags]) == 0
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), merged)
    return merged


@pytest.mark.parametrize("more", CASES)
def test_it_follows_peft_across_a_resume_and_both_exports_carry_the_weights(train, monkeypatch, tmp_path, more):
    settings = lora_run(train, tmp_path, *more)
    peer, batches = one_process_with_lora(train, monkeypatch, *settings)
    train(*settings, "train.stop_after_steps=7")
    train(*settings, "lora.also_train=auto", "train.recompute=full")
    assert_follows_peft(peer, batches)
    assert_same_logits(assert_both_exports_agree(), peer)


def test_the_adapters_stand_still_while_only_the_embeddings_train(train, monkeypatch, tmp_path):
    settings = [*lora_run(train, tmp_path), *WARMING_UP]
    peer, batches = one_process_with_lora(train, monkeypatch, *settings)
    train(*settings, "train.stop_after_steps=5")
    train(*settings)
    assert_follows_peft(peer, batches, only_embeddings_in=ONLY_EMBEDDINGS_IN)


@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_train_by_default_and_every_reader_gets_their_rows(train, tied, capsys):
    write_base_model(tie_word_embeddings=tied)
    settings = [*prepare_languages(), "lora.rank=2"]
    train(*settings)
    assert assert_both_exports_agree().config.vocab_size == 363
    last = metrics()[-1]["val_loss"]
    assert last < metrics()[0]["val_loss"]

    held_out = ["data.val_path=[tokens/held-out, tokens/english]", "data.seq_len=16"]
    for model in ("run", "adapter"):
        capsys.readouterr()
        assert main(["eval", model, *held_out, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(last, abs=1e-5)
        for rank in (0, 4):
            train(*settings, f"model.init_from={model}", f"lora.rank={rank}", "run.dir=next", "train.max_steps=0")
            assert metrics("next")[0]["val_loss"] == pytest.approx(last, abs=1e-5)
            assert "merged into the frozen" not in capsys.readouterr().out
            shutil.rmtree("next")


def test_an_adapter_that_saved_its_head_goes_on_training_it(train, tmp_path):
    settings = lora_run(train, tmp_path)
    theirs = write_adapter("theirs", modules_to_save=["lm_head"])
    train(*settings, "model.init_from=theirs", "train.max_steps=0")
    assert find_checkpoint("run").manifest.config["lora.also_train"] == ["lm_head"]
    assert_same_logits(assert_both_exports_agree(), theirs)


@pytest.mark.parametrize("more", CASES)
def test_plan_counts_the_whole_weights(train, small_config, monkeypatch, tmp_path, more):
    settings = lora_run(train, tmp_path, *more, "train.max_steps=1", "train.precision=bf16")
    held = []

    def count(backend, *_):
        trained = list(backend.parameters.values())
        held.append([sum(each.nbytes for each in kind) for kind in (trained, backend.frozen.values())])

    faults.before(faults.Backend, "clip_and_check", count, monkeypatch.setattr)
    train(*settings)
    [(trained_bytes, frozen_bytes)] = held
    job = job_for(small_config, *settings)
    planned = memory_needed(job.workload_at(1))
    assert (planned.weights, planned.optimizer) == (trained_bytes + frozen_bytes, 2 * trained_bytes)
    assert job.checkpoint_bytes == 3 * trained_bytes
