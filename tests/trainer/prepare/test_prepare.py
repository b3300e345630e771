import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from entrypoint.cli import main
from tests.support.command import trainer
from tests.support.in_process import job_for
from tests.support.small import write_index
from trainer.data.corpus import Corpus
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.formats import megatron
from trainer.formats.token_manifest import TokenManifest
from trainer.prepare import chunks
from trainer.prepare import encode as preparing
from trainer.prepare.inputs import find_inputs
from trainer.prepare.writer import TokenWriter
from trainer.tokens.tokenizer import load_tokenizer

TEXTS = ["First, a line.\nAnd a second; with “quotes”.", "ภาษาไทย and <|end_of_text|> as text", "  spaces  "]
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
BYTE_TOKENS = [token for text in TEXTS for token in (256, *text.encode(), 257)]


def prepare(*arguments, tokenizer="bytes", out="out"):
    assert main(["prepare", *map(str, arguments), "--tokenizer", tokenizer, "--out", out]) == 0
    source = Source(out, out)
    return source.read(0, source.length).tolist()


@pytest.fixture
def bpe():
    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    engine.train_from_iterator([*TEXTS, "a\n\nb\n\n\n"], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet))
    engine.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>"])
    engine.enable_truncation(4)  # Some published files have this on.
    engine.save("tokenizer.json")
    engine.no_truncation()
    return engine


def test_each_json_line_and_each_text_file_is_a_document():
    Path("in").mkdir()
    for index, text in enumerate(TEXTS):
        Path(f"in/{index}.txt").write_text(text)
    Path("a.jsonl").write_text(JSON_LINES)
    assert prepare("a.jsonl") == prepare("in", out="second") == BYTE_TOKENS
    manifest = TokenManifest.read(Path("out"))
    assert (manifest.documents, manifest.tokens, manifest.largest_id) == (3, len(BYTE_TOKENS), 257)


def test_the_byte_tokenizers_file_agrees_with_its_fast_path():
    tokenizer = load_tokenizer("bytes")
    for text, ids in zip(TEXTS, tokenizer.encode(TEXTS), strict=True):
        assert tokenizer.engine.encode(text, add_special_tokens=False).ids == ids.tolist()


def test_a_tokenizer_json_marks_documents_and_leaves_lookalikes_as_text(bpe):
    Path("a.jsonl").write_text(JSON_LINES)
    tokens = prepare("a.jsonl", tokenizer="tokenizer.json")
    begin, end = (bpe.token_to_id(token) for token in ("<|begin_of_text|>", "<|end_of_text|>"))
    assert (tokens.count(begin), tokens.count(end)) == (3, 3)
    expected = "".join(f"<|begin_of_text|>{text}<|end_of_text|>" for text in TEXTS)
    assert bpe.decode(tokens, skip_special_tokens=False) == expected


def test_a_long_text_file_gives_the_tokens_of_the_whole(bpe):
    text = "".join(np.random.default_rng(0).choice(["a line.\n", "\n", "  spaces  ", "First\n"], 60_000))
    Path("a.txt").write_text(text)
    assert prepare("a.txt", tokenizer="tokenizer.json")[1:-1] == bpe.encode(text).ids
    assert Source("out", "out").parts[0].documents == 1


def test_the_same_command_again_is_harmless_and_another_is_refused(capsys):
    Path("a.jsonl").write_text(JSON_LINES)
    assert prepare("a.jsonl") == prepare("a.jsonl")
    Path("b.txt").write_text("other")
    assert main(["prepare", "b.txt", "--tokenizer", "bytes", "--out", "out"]) == 2
    assert "already holds other token files" in capsys.readouterr().err
    assert np.fromfile("out/tokens.bin", np.uint16).tolist() == BYTE_TOKENS


def test_empty_documents_are_reported(capsys):
    Path("a.jsonl").write_text(JSON_LINES + '{"text": ""}\n{"text": null}\n')
    assert prepare("a.jsonl") == BYTE_TOKENS
    assert "2 documents were empty" in capsys.readouterr().err


def test_a_count_of_one_has_its_noun_in_the_singular(capsys):
    Path("in").mkdir()
    Path("in/a.jsonl").write_text('{"text": "a"}\n{"text": ""}\n')
    Path("in/.notes").write_text("hidden")
    prepare("in")
    printed = capsys.readouterr()
    assert "out holds 3 tokens from 1 document, for" in printed.out
    assert "1 document was empty" in printed.err
    assert "Leaving out 1 hidden file or folder in" in printed.err

    Path("chat.jsonl").write_text('{"prompt": "Why?", "completion": "So."}\n')
    prepare("chat.jsonl", "--chat-template=instruction", out="examples")
    assert "tokens from 1 example, for" in capsys.readouterr().out


def written(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("chunks_done", [0, 1, 4, 9])
def test_a_cut_off_prepare_continues_to_the_same_bytes(chunks_done, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_CHARACTERS", 150)
    monkeypatch.setattr(preparing, "BOOKMARK_EVERY_S", -1)
    for name in "abc":
        Path(f"{name}.jsonl").write_text(JSON_LINES * 2)
    inputs, tokenizer, encoded = find_inputs(["*.jsonl"], Path("out")), load_tokenizer("bytes"), []
    preparing.prepare(inputs, tokenizer, Path("whole"))

    def cut_off(*arguments):
        yield from itertools.islice(preparing.encode_here(*arguments), chunks_done)
        raise KeyboardInterrupt

    def counting(*arguments):
        encoded.extend(preparing.encode_here(*arguments))
        return encoded

    with pytest.raises(KeyboardInterrupt):
        preparing.prepare(inputs, tokenizer, Path("out"), encode=cut_off)
    with Path("out/.tokens.partial").open("ab") as partial:
        partial.write(b"written after the last bookmark")
    with pytest.raises(InputError, match="is unfinished"):
        Source("out", "out")
    preparing.prepare(inputs, tokenizer, Path("out"), encode=counting)
    assert written("out") == written("whole") and len(encoded) == 9 - chunks_done


@pytest.mark.heavy
def test_any_number_of_workers_gives_the_same_bytes(bpe):
    Path("a.jsonl").write_text(JSON_LINES * 9000)
    for workers in (1, 3):
        trainer("prepare", "a.jsonl", "--tokenizer=tokenizer.json", f"--out={workers}", f"--workers={workers}")
    assert written("1") == written("3")


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.lists(st.lists(st.integers(0, 2**16 - 1), min_size=1), min_size=1), st.sampled_from([2**16, 128256]))
def test_token_files_round_trip_and_match_an_independent_writer(documents, vocab_size):
    dtype, tokens = megatron.token_type(vocab_size), list(itertools.chain(*documents))
    with tempfile.TemporaryDirectory() as folder:
        with TokenWriter(Path(folder), dtype, "request") as writer:
            for document in documents:
                writer.append(np.array(document), [(len(document), True)])
            writer.publish()
            writer.clean_up()
        assert Source(folder, folder).read(0, len(tokens)).tolist() == tokens
        write_index(f"{folder}/expected", list(map(len, documents)), dtype.name)
        assert written(folder)["tokens.idx"] == written(folder)["expected.idx"]


def test_sources_with_different_tokenizers_are_not_mixed(bpe):
    Path("a.jsonl").write_text(JSON_LINES)
    prepare("a.jsonl", out="first"), prepare("a.jsonl", tokenizer="tokenizer.json", out="second")
    with pytest.raises(InputError, match="different tokenizers"):
        Corpus(job_for("tiny", "data.path=[first, second]", "data.seq_len=4").config, 1000)


def test_a_chosen_end_token_stays_with_the_data(bpe):
    Path("a.tsv").write_text('id\ttext\n1\t"Hello" she said\n')
    tokens = prepare("a.tsv", "--format=unquoted-tsv", "--end-token=<|begin_of_text|>", tokenizer="tokenizer.json")
    assert bpe.decode(tokens, skip_special_tokens=False) == '"Hello" she said<|begin_of_text|>'
    assert load_tokenizer("out").end_id == tokens[-1]


def test_a_users_tokenizer_in_the_output_folder_is_not_replaced():
    Path("a.txt").write_text("text")
    Path("out").mkdir()
    Path("out/tokenizer_config.json").write_text("mine")
    assert main(["prepare", "a.txt", "--tokenizer=bytes", "--out=out"]) == 2
    assert Path("out/tokenizer_config.json").read_text() == "mine"


def test_an_unfinished_part_of_a_data_folder_is_refused():
    Path("a.txt").write_text("text")
    assert main(["prepare", "a.txt", "--tokenizer=bytes", "--out=all/web"]) == 0
    with (
        TokenWriter(Path("all/code"), np.dtype("<u2"), "killed"),
        pytest.raises(InputError, match="code is unfinished"),
    ):
        Source("all", "all")
