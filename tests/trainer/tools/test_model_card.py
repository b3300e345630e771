"""The model card of an export."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import yaml
from huggingface_hub import ModelCard

from entrypoint.cli import main
from tests.support.languages import with_both_languages
from tests.support.new_language import prepare_languages, write_base_model
from tests.support.small import metrics
from trainer.checkpoint.locate import find_checkpoint
from trainer.tools.model_card import model_card


def card_of(*flags):
    assert main(["export", "run", "--out=model", *flags]) == 0
    return Path("model/README.md").read_text()


def test_it_has_the_base_the_data_the_tokens_and_the_scores_and_no_path(train, tmp_path):
    write_base_model()
    train(*prepare_languages(), "data.val_names=[]")
    card = card_of()
    last = metrics()[-1]
    name = f"{tmp_path}/tokens/held-out"
    start = last["changes"][f"val_bits_per_byte_of{name}"]["start"]
    assert "a local model named `base`" in card and "363 ids" in card
    assert "Tokens: 1,536 by step 12" in card and "| `thai` | 1,536 |" in card
    assert f"| Bits per byte | `held-out` | {start:.4f}, by the base model | " in card
    assert f"by the base model | {last['val_bits_per_byte_by_source'][name]:.4f} |" in card
    assert ModelCard(card).data.library_name == "transformers"
    for path in Path("model").iterdir():
        assert tmp_path.name.encode() not in path.read_bytes(), path


def test_names_stay_text_and_an_average_claims_no_scores(train):
    names = json.dumps(["a | `b`\n# <img src=x>", "down"])
    train(*with_both_languages(), f"data.names={names}")
    card = card_of("--average-last=2")
    assert "| `a    b  # <img src=x>` | 1,152 |\n| `down` | 384 |" in card
    assert "the mean of steps 8, 12" in card and "Scores" not in card and "trained from scratch" in card


def test_a_hub_model_is_named_and_a_bucket_is_not(unbroken):
    manifest = replace(find_checkpoint(str(unbroken)).manifest, began_from="owner/model")
    manifest.config.update({"data.val_path": ["s3://secret", "s3://secret/a/thai"]})
    for name in ("val_loss_of/secret", "val_loss_of/secret/a/thai"):
        manifest.scores[name] = manifest.scores["val_loss"]
    card = model_card(manifest, is_adapter=False, averaged_steps=[])
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "owner/model"
    assert "`thai`" in card and "secret" not in card


def test_it_claims_neither_a_base_that_was_never_read_nor_a_score_that_the_base_never_had(train):
    write_base_model()
    settings = [*prepare_languages(), "stages=[{after_step: 6, data.seq_len: 32}]"]
    train(*settings, "train.stop_after_steps=2")
    shutil.copytree("base", "other")
    train(*settings, "model.init_from=other")
    card = card_of()
    assert "named `base`" in card and ", at step 6 |" in card and "by the base model" not in card
