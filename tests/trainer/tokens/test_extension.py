"""extend-tokenizer, against the libraries that read its result."""

import gzip
import json
import re
import shutil
import string
import tracemalloc
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from entrypoint.cli import main
from tests.support.new_language import ENGLISH, english_bpe, extend, sentences, write_documents, write_english_tokenizer
from tests.support.published import TURN, write_json
from tests.trainer.prepare.test_prepare import prepare
from tests.trainer.tokens.test_conversion import train_sentencepiece
from trainer.prepare.inputs import find_inputs
from trainer.prepare.options import Options
from trainer.prepare.text_sample import sample_text
from trainer.tokens.tokenizer import read_tokenizer

TRAINING = sentences(200)
UNSEEN = sentences(20, seed=1)
KINDS = ["byte-level", "byte-level with bytes missing", "SentencePiece", "SentencePiece with an added token"]


def write_base(kind="byte-level"):
    """Returns the tokenizer in ./base, as the trainer reads it."""
    if kind.startswith("SentencePiece"):
        train_sentencepiece(model_type="bpe", normalization_rule_name="identity", remove_extra_whitespaces=False)
        Path("base").mkdir()
        shutil.move("tokenizer.model", "base")
        if "added" in kind:
            write_json("base/tokenizer_config.json", {"additional_special_tokens": [TURN]})
    elif "missing" in kind:
        write_english_tokenizer("base", alphabet=sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set("Ąñ")))
    else:
        write_english_tokenizer("base")
    return read_tokenizer("base").engine


def ids_of(engine, texts):
    return [encoding.ids for encoding in engine.encode_batch(texts, add_special_tokens=False)]


def count_tokens(engine, texts):
    return sum(map(len, ids_of(engine, texts)))


@pytest.mark.parametrize("kind", KINDS)
def test_old_ids_stay_and_the_new_language_takes_fewer_tokens(kind):
    old = write_base(kind)
    with_some_english = [*TRAINING, ENGLISH[:3000]]
    new = extend(write_documents("text.jsonl", with_some_english), count=100)

    assert old.get_vocab().items() <= new.get_vocab().items()
    assert sorted(new.get_vocab().values()) == list(range(old.get_vocab_size() + 100))
    assert new.get_added_tokens_decoder() == old.get_added_tokens_decoder()
    assert count_tokens(new, UNSEEN) < 0.3 * count_tokens(old, UNSEEN)
    english = [ENGLISH[:3000], topics["import"]]
    assert ids_of(new, english) == ids_of(old, english)


@pytest.mark.parametrize("kind", KINDS)
def test_prepare_and_transformers_give_the_same_ids_and_any_text_comes_back(kind):
    write_base(kind)
    engine = extend(write_documents("text.jsonl", TRAINING), count=100)
    served = AutoTokenizer.from_pretrained("extended")
    for number, text in enumerate([*UNSEEN[:2], f"In 2024,\n\n  {UNSEEN[2]}\N{SNAKE}"]):
        prepared = prepare(write_documents("one.jsonl", [text]), tokenizer="extended", out=f"tokens-{number}")
        assert prepared[1:-1] == served.encode(text, add_special_tokens=False)

    # SentencePiece's kind reads its own mark for a space as a space, with or without new tokens.
    characters = st.characters(codec="utf-8", exclude_characters="\N{LOWER ONE EIGHTH BLOCK}")
    parts = st.text(characters) | st.sampled_from([*UNSEEN, "\x04", "\U00040000"])

    @settings(deadline=None, database=None)
    @given(st.lists(parts).map("".join))
    def comes_back(text):
        assert engine.decode(ids_of(engine, [text])[0]) == text

    comes_back()


@pytest.mark.parametrize("kind", KINDS[2:])
def test_sentencepiece_reads_the_extended_model_file_alike(kind):
    write_base(kind)
    engine = extend(write_documents("text.jsonl", TRAINING), count=100)
    peer = sentencepiece.SentencePieceProcessor("extended/tokenizer.model")
    texts = [*UNSEEN, "".join(UNSEEN).replace(" ", ""), f"a   {UNSEEN[0]}", ENGLISH[:2000]]
    assert peer.vocab_size() == engine.get_vocab_size()
    assert peer.encode(texts) == ids_of(engine, texts)


def test_it_goes_on_as_the_librarys_own_training_would_have():
    text = " ".join(ENGLISH.split())  # A new token never ends with a space, so none is a run of spaces.
    write_english_tokenizer("base", text=text)
    Path("text.txt").write_text(text)
    ours = extend("text.txt", count=100)
    unbroken = english_bpe(400, text)
    assert len(unbroken.get_vocab().keys() - ours.get_vocab().keys()) <= 3  # Equal counts may be taken in any order.
    assert count_tokens(ours, [text]) == pytest.approx(count_tokens(unbroken, [text]), rel=0.001)


@pytest.mark.parametrize("kind", ["byte-level", "SentencePiece"])
def test_a_language_in_ascii_gets_tokens_too_unless_that_is_forbidden(kind, capsys):
    old = write_base(kind)
    latin = sentences(200, letters=string.ascii_lowercase)
    write_documents("text.jsonl", latin + TRAINING[:10])
    assert count_tokens(extend("text.jsonl"), latin) < 0.6 * count_tokens(old, latin)
    assert "English text can get other ids" in capsys.readouterr().out
    assert ids_of(extend("text.jsonl", "--ascii-tokens=no", out="kept"), latin) == ids_of(old, latin)


def test_an_extension_can_be_extended():
    write_base()
    first = extend(write_documents("text.jsonl", TRAINING), count=30)
    second = extend("text.jsonl", tokenizer="extended", count=30, out="again")
    assert first.get_vocab().items() < second.get_vocab().items()
    assert count_tokens(second, UNSEEN) < count_tokens(first, UNSEEN)


def reported(capsys):
    rows = re.findall(r"^  (\S+) +([\d.]+) +([\d.]+) +[\d.]+$", capsys.readouterr().out, re.MULTILINE)
    return {Path(name).name: (float(before), float(after)) for name, before, after in rows}


def test_the_report_has_the_tokens_per_byte_of_each_file_or_language(capsys):
    old = write_base()
    texts = {"thai": TRAINING, "english": [ENGLISH[:2000]]}
    files = [write_documents(f"{name}.jsonl", texts[name], lang=name) for name in texts]
    new = extend(*files)
    by_file = reported(capsys)
    extend(*files, "--split-by=lang", out="again")
    by_language = reported(capsys)
    for name, of_language in texts.items():
        size = len("".join(of_language).encode())
        expected = [count_tokens(engine, of_language) / size for engine in (old, new)]
        assert by_file[f"{name}.jsonl"] == by_language[name] == pytest.approx(expected, abs=0.001)


def test_each_form_of_the_same_text_gives_the_same_tokens():
    write_base()
    expected = extend(write_documents("text.jsonl", TRAINING)).get_vocab()
    Path("packed.jsonl.gz").write_bytes(gzip.compress(Path("text.jsonl").read_bytes()))
    parquet.write_table(pyarrow.table({"body": TRAINING}), "table.parquet")
    pairs = zip(TRAINING[::2], TRAINING[1::2], strict=True)
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    Path("broken.jsonl").write_text(Path("text.jsonl").read_text() + "{\n")
    forms = ["packed.jsonl.gz", "table.parquet --text-key=body", "chats.jsonl", "broken.jsonl --skip-broken"]
    for number, arguments in enumerate(forms):
        assert extend(*arguments.split(), out=f"out-{number}").get_vocab() == expected


def test_a_sorted_corpus_is_sampled_evenly_in_bounded_memory():
    write_documents("text.jsonl", [letter * 500 for letter in "abcd" for _ in range(4000)])
    inputs = find_inputs(["text.jsonl"], Path("out"))
    tokenizer = read_tokenizer("bytes")
    tracemalloc.start()
    sample = sample_text(inputs, tokenizer, Options(), limit_bytes=400_000)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    text = "".join(sample.whole.texts)
    assert sample.whole.offered_bytes == 8_000_000 and 300_000 < len(text) <= 400_000
    assert [text.count(letter) / len(text) for letter in "abcd"] == pytest.approx([0.25] * 4, abs=0.05)
    assert peak_bytes < 3_000_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("text.jsonl --new-tokens=5000", r"--new-tokens is 5,000, but the text repeats enough for only \d+"),
        (f"text.jsonl --new-tokens={10**20}", "the text repeats enough for only"),
        ("text.jsonl --tokenizer=unigram.json", "is a Unigram tokenizer"),
        ("text.jsonl --out=base", "base already exists and is not empty"),
        ("empty.jsonl", "There is no text in empty.jsonl"),
        ("broken.jsonl", "broken.jsonl, line 2.*add --skip-broken"),
        ("ids.jsonl", "it holds token ids, and no text"),
    ],
)
def test_what_cannot_work_is_refused_and_writes_nothing(arguments, message, capsys):
    write_base()
    write_documents("text.jsonl", TRAINING)
    write_documents("empty.jsonl", [""])
    Path("broken.jsonl").write_text('{"text": "a"}\n{\n')
    Path("ids.jsonl").write_text('{"input_ids": [1, 2], "labels": [-100, 2]}\n')
    Tokenizer(models.Unigram([("a", -1.0)])).save("unigram.json")
    assert main(["extend-tokenizer", "--tokenizer=base", "--new-tokens=9", "--out=out", *arguments.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("out").exists()
