"""Held-out loss by source, in bits per byte, and before the first step."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from entrypoint.cli import main
from tests.support.in_process import train_here
from tests.support.peer import initial_peer, peer_loss
from tests.support.small import learnable_tokens, metrics
from trainer.evaluation.loss_sums import LossSums
from trainer.tokens.text_sizes import text_sizes
from trainer.tokens.tokenizer import Tokenizer

TEXTS = {"english": "All human beings are born free. ", "thai": "เราทุกคนเกิดมาอย่างอิสระ "}


def test_step_0_has_the_loss_of_the_first_weights_once(train, unbroken, capsys):
    peer, rows = initial_peer(train), torch.tensor(learnable_tokens(16 * 7 + 1, seed=1)).unfold(0, 17, 16)
    train("eval.at_start=true", "train.max_steps=0")
    assert f"\nstep=0 val_loss={peer_loss(peer, rows[:, :-1], rows[:, 1:]):.4f}\n" in capsys.readouterr().out
    train("eval.at_start=true", "train.stop_after_steps=1")
    train("eval.at_start=true")
    assert [record["step"] for record in metrics()] == list(range(13)) and main(["status", "run"]) == 0
    assert [record["loss"] for record in metrics()[1:]] == [record["loss"] for record in metrics(unbroken)]


def test_named_sources_are_shown_with_bits_per_byte(capsys):
    for name, text in TEXTS.items():
        Path(f"{name}.txt").write_text(text * 30)
        assert main(["prepare", f"{name}.txt", "--tokenizer=bytes", f"--out={name}"]) == 0
    settings = ["data.val_path=[english, thai]", "data.val_names=[en, <th>]", "train.max_steps=1", "eval.max_samples=4"]
    train_here("tiny", "run.dir=run", *settings)
    [record] = metrics()
    # Here a token is a byte, and these samples end before the end token.
    expected = {name: pytest.approx(loss / math.log(2)) for name, loss in record["val_loss_by_source"].items()}
    assert record["val_bits_per_byte_by_source"] == expected and list(expected) == ["en", "<th>"]
    assert "  Source <th>: val_loss=" in capsys.readouterr().out
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val_bits_per_byte_by_source"] == pytest.approx(
        record["val_bits_per_byte_by_source"]
    )
    assert main(["status", "run"]) == 0
    page = Path("run/status.html").read_text()
    assert (
        "Loss on <th>" in capsys.readouterr().out and "<h3>&lt;th&gt;: Validation loss" in page and "<th>:" not in page
    )


@pytest.mark.parametrize("kind", ["byte level", "SentencePiece"])
def test_the_tokens_of_a_text_add_up_to_its_bytes(kind):
    engine = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    if kind == "byte level":
        engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    else:
        engine.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    engine.train_from_iterator(TEXTS.values(), tokenizers.trainers.BpeTrainer(show_progress=False, **options))
    engine = tokenizers.Tokenizer.from_str(json.dumps(json.loads(engine.to_str()) | {"added_tokens": []}))
    engine.add_special_tokens(["<end>"])
    engine.add_tokens(["ñandú"])
    text = "".join(TEXTS.values()) + "ñandú 😀 ខ្មែរ"
    ids = np.array([*engine.encode(f"{text}<end>").ids, -100, 10**6])
    sums = LossSums(1, text_sizes(Tokenizer(kind, engine.to_str(), None, "")))
    sums.add(np.zeros(len(ids)), ids, slots=np.zeros_like(ids))
    assert sums.text_bytes == [len(text.encode())]
