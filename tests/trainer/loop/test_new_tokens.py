"""Data of an extended tokenizer: the model grows, the new rows begin well, and the scores go back to the base."""

import itertools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrypoint.cli import main
from tests.support import faults
from tests.support.in_process import QuietLink
from tests.support.new_language import (
    prepare_languages,
    sentences,
    write_base_model,
    write_english_tokenizer,
)
from tests.support.published import TURN
from tests.support.small import assert_same_curve, metrics
from trainer.errors import InputError, Status
from trainer.loop.train_step import TrainStep

LENGTH = 16  # The small config's.
TEMPLATE = "{% for m in messages %}{{ m.content }}" + TURN + "{% endfor %}"


def exported(run="run"):
    assert main(["export", run, f"--out={run}-model"]) == 0
    return AutoModelForCausalLM.from_pretrained(f"{run}-model")


def weighted_mean(rows, ratio):
    return np.average(rows.detach().numpy(), axis=0, weights=ratio ** np.arange(len(rows)))


def pieces_in_text(old, new):
    """Finds which old tokens stand where each new one does, in the two tokenizers' ids of one text."""
    text = " ".join(sentences(50))
    old_ids = iter(old.encode(text, add_special_tokens=False))
    found = {}
    for index in new.encode(text, add_special_tokens=False):
        pieces = [next(old_ids)]
        while spelled(old, pieces) != spelled(new, [index]):
            pieces.append(next(old_ids))
        if index >= len(old):
            found[index] = pieces
    return found


def spelled(tokenizer, ids):
    return "".join(tokenizer.convert_ids_to_tokens(ids))


def assert_rows_begin_from_pieces(grown, base, pieces=None):
    old, new = (AutoTokenizer.from_pretrained(name) for name in ("base", "extended"))
    pieces = pieces or pieces_in_text(old, new)
    assert len(pieces) > (len(new) - len(old)) / 2
    ratios = {"model.embed_tokens.weight": 1.0, "lm_head.weight": 0.0}
    if base.config.tie_word_embeddings:
        ratios = dict.fromkeys(ratios, 0.5)
    for name, ratio in ratios.items():
        rows, old_rows = grown.state_dict()[name], base.state_dict()[name]
        assert torch.equal(rows[: len(old)], old_rows[: len(old)])
        assert torch.equal(rows[len(new) : len(old_rows)], old_rows[len(new) :])
        for index, of_token in pieces.items():
            np.testing.assert_allclose(rows[index], weighted_mean(old_rows[of_token], ratio), atol=1e-6)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("stored_rows", "rows"), [(303, 363), (320, 363), (400, 400)])
def test_the_model_grows_by_itself_and_spare_rows_begin_anew_too(train, tied, stored_rows, rows):
    base = write_base_model(stored_rows, tie_word_embeddings=tied)
    train(*prepare_languages(), "train.max_steps=0")
    grown = exported()
    assert grown.config.vocab_size == rows
    assert_rows_begin_from_pieces(grown, base)
    text = sentences(1, seed=2)[0]
    served, extended = (AutoTokenizer.from_pretrained(name) for name in ("run-model", "extended"))
    assert served.encode(text) == [300, *extended.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize("how", ["from a run", "as a branch", "beside the weights", "with a larger vocabulary", "LoRA"])
def test_every_way_to_bring_new_tokens_begins_their_rows_alike(train, how):
    base = write_base_model(400 if how == "as a branch" else 303)
    train(*prepare_languages("base", out="old"), "train.max_steps=0", "run.dir=parent")
    more = {
        "from a run": ["model.init_from=parent"],
        "as a branch": ["checkpoint.resume=parent/checkpoints/step-00000000", "optim.lr=0", "train.max_steps=1"],
        "beside the weights": ["model.init_from=mixed"],
        "with a larger vocabulary": ["model.overrides.vocab_size=384"],
        "LoRA": ["lora.rank=2"],
    }[how]
    shutil.copytree("base", "mixed")
    shutil.copytree("extended", "mixed", dirs_exist_ok=True)
    train(*prepare_languages(), "train.max_steps=0", *more)
    assert_rows_begin_from_pieces(exported(), base)


def test_words_that_transformers_has_added_begin_from_their_pieces(train):
    base = write_base_model()
    engine = Tokenizer.from_file("base/tokenizer.json")
    words = list(dict.fromkeys(sentences(1)[0].split()))[:3]
    pieces = {index: engine.encode(word).ids for index, word in enumerate(words, 303)}
    engine.add_tokens(words)
    shutil.copy("base/tokenizer_config.json", "extended")
    engine.save("extended/tokenizer.json")
    train(*prepare_languages(), "train.max_steps=0")
    assert_rows_begin_from_pieces(exported(), base, pieces)


def test_english_from_the_old_tokenizer_is_named_and_no_held_out_data_gets_a_warning(train, capsys):
    write_base_model()
    settings = [*prepare_languages(), "data.val_path=[]", "data.val_names=[]", "train.max_steps=1"]
    train(*settings)
    assert "Nothing will show whether the model beats its base" in capsys.readouterr().err
    assert main(["prepare", "english.jsonl", "--tokenizer=base", "--out=tokens/old"]) == 0
    with pytest.raises(InputError, match="tokens/old were prepared with different tokenizers: extended and base"):
        train(*settings, "data.path=tokens", "run.dir=mixed")


def test_a_resume_keeps_the_vocabulary_the_rows_and_the_bases_scores(train):
    write_base_model()
    settings = prepare_languages()
    train(*settings, "run.dir=whole")
    train(*settings, "train.stop_after_steps=3")
    train(*settings)
    assert_same_curve("run", "whole", tolerance=0)
    assert metrics()[-1]["changes"] == metrics("whole")[-1]["changes"]


def test_plan_doctor_and_data_on_s3_have_the_grown_model(train, small_config, s3, capsys):
    base = write_base_model()
    settings = prepare_languages()
    assert main(["doctor", "--config", small_config, *settings, "lora.rank=2"]) == 0
    assert "of which 11,616 train whole" in capsys.readouterr().out
    assert main(["plan", "--config", small_config, *settings, "lora.rank=2", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["parameters"] == base.num_parameters() + 2 * 60 * 16
    assert plan["trained_parameters"] == 2 * 363 * 16 + 2 * 2 * (4 * 32 + 3 * 40)

    for path in Path("tokens/thai").iterdir():
        s3.client.upload_file(str(path), s3.bucket, f"thai/{path.name}")
    train(*settings, f"data.path={s3.url}/thai", "data.val_path=[]", "data.val_names=[]", "train.max_steps=0")
    assert_rows_begin_from_pieces(exported(), base)


def test_only_a_tokenizer_that_is_known_to_extend_the_models_grows_it(train):
    write_base_model()
    settings = prepare_languages()
    write_english_tokenizer("base", text="Other words, which give other merges. " * 9 + " ".join(sentences(9)))
    with pytest.raises(InputError, match="which is not the model's tokenizer"):
        train(*settings)
    Path("base/tokenizer.json").unlink()
    with pytest.raises(InputError, match="has no tokenizer to show that the data's only adds tokens"):
        train(*settings)


def summed_loss(model, ids, counted=None):
    ids = torch.tensor(ids)
    losses = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
    return (losses if counted is None else losses[torch.tensor(counted[1:])]).sum().item()


def bases_bits_per_byte(base, source):
    """Gives transformers the text that the run evaluates, in the old tokenizer's ids and in samples as long."""
    old, new = (AutoTokenizer.from_pretrained(name) for name in ("base", "extended"))
    ids = np.fromfile(f"{source}/tokens.bin", "<u2").tolist()
    evaluated = new.convert_ids_to_tokens(ids[: (len(ids) - 1) // LENGTH * LENGTH + 1])
    size = sum(len(token) for token in evaluated if not token.startswith("<|"))  # One character spells one byte.
    old_ids = old.encode(new.decode(ids), add_special_tokens=False)
    while spelled(old, old_ids) != "".join(evaluated):
        old_ids.pop()
    windows = [old_ids[start : start + LENGTH + 1] for start in range(0, len(old_ids) - 1, LENGTH)]
    return sum(summed_loss(base, window) for window in windows) / math.log(2) / size


@pytest.mark.parametrize(
    ("stored_rows", "more"), [(303, []), (320, ["lora.rank=2"]), (400, ["train.micro_batch_size=1"])]
)
def test_scores_are_compared_with_the_base_model_under_its_own_tokenizer(train, capsys, stored_rows, more):
    base = write_base_model(stored_rows)
    train(*prepare_languages(), *more)
    first, *_, last = metrics()
    for name, source in {"thai": "tokens/held-out", "english": "tokens/english"}.items():
        expected = bases_bits_per_byte(base, source)
        for record in (first, last):
            change = record["changes"][f"val_bits_per_byte_of/{name}"]
            assert change["of_base"] and change["start"] == pytest.approx(expected, abs=1e-4)
            assert change["change"] == pytest.approx(record["val_bits_per_byte_by_source"][name] - expected, abs=1e-4)
    assert "since the base model" in capsys.readouterr().out
    assert main(["status", "run"]) == 0
    assert "from the base model to step 12" in capsys.readouterr().out
    assert "than the base model" in Path("run/status.html").read_text()


def test_the_base_scores_each_example_alone_and_each_task_with_its_own_tokenizer(train, capsys):
    base = write_base_model()
    words = sentences(1)[0].split()
    pairs = [(f"{asked} {asked}", said) for asked, said in itertools.pairwise(words)]
    Path("chats.jsonl").write_text("".join(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in pairs))
    Path("chat.jinja").write_text(TEMPLATE)
    assert main(["prepare", "chats.jsonl", "--tokenizer=extended", "--chat-template=chat.jinja", "--out=chats"]) == 0
    questions = [{"context": asked, "choices": [said, "no"], "answer": 0} for asked, said in pairs]
    Path("words.jsonl").write_text("".join(json.dumps(question) + "\n" for question in questions))
    held_out = ["data.val_path=chats", "data.val_names=[]", "eval.tasks=words.jsonl", "data.document_mask=true"]
    train(*prepare_languages(), *held_out, "data.seq_len=64", "train.max_steps=0")
    changes = metrics()[0]["changes"]

    old = AutoTokenizer.from_pretrained("base")
    nats = 0
    for asked, said in pairs:
        prompt, answer = (old.encode(text + TURN, add_special_tokens=False) for text in (asked, said))
        nats += summed_loss(base, prompt + answer, [False] * len(prompt) + [True] * len(answer))
    size = len("".join(said for _, said in pairs).encode())
    assert changes["val_bits_per_byte"]["start"] == pytest.approx(nats / math.log(2) / size, abs=1e-4)

    train(
        *prepare_languages("base", out="old"), *held_out[2:], "data.seq_len=64", "train.max_steps=0", "run.dir=old-run"
    )
    for key in ("acc", "bits_per_byte"):
        assert changes[f"{key}_of/words"]["start"] == pytest.approx(
            metrics("old-run")[0]["tasks"]["words"][key], abs=1e-4
        )


def test_a_run_with_no_new_token_has_step_0_as_its_start(train):
    write_base_model()
    train(*prepare_languages("base"), "model.overrides.vocab_size=320")
    assert not metrics()[0]["changes"] and "of_base" not in metrics()[-1]["changes"]["val_loss"]


@pytest.mark.parametrize("stored_rows", [303, 400])
def test_eval_refuses_to_score_the_base_on_tokens_that_it_never_saw(stored_rows, capsys):
    write_base_model(stored_rows)
    prepare_languages()
    assert main(["eval", "base", "data.val_path=tokens/held-out", "data.seq_len=16"]) == 2
    assert "the model's own tokenizer" in capsys.readouterr().err


def test_a_stop_cuts_the_bases_evaluation_short_and_the_next_start_makes_it(train, monkeypatch):
    write_base_model()
    settings = prepare_languages()
    link = QuietLink()
    evaluations = []

    def stop(*_):
        evaluations.append(True)
        link.stop_requested = True

    with monkeypatch.context() as patches:
        faults.before(TrainStep, "evaluate", stop, patches.setattr)
        assert train(*settings, link=link) == Status.STOPPED
    assert len(evaluations) == 2 and not metrics()
    train(*settings)
    assert metrics()[0]["changes"]["val_bits_per_byte"]["of_base"]
