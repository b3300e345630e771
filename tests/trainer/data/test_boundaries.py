"""The document mask finds the same documents, however they were stored."""

import json
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pytest

from entrypoint.cli import main
from tests.support.documents import BEGIN, END, MARKS, masked_data, some_documents, write_documents
from tests.support.in_process import job_for
from tests.support.small import metrics, write_tokens
from trainer.data.corpus import Corpus
from trainer.errors import InputError
from trainer.formats import data_file

DOCUMENTS = some_documents(90, seed=0)
MARKED = {
    "no token": lambda ids: list(ids),
    "an end token": lambda ids: [*ids, END],
    "a begin token": lambda ids: [BEGIN, *ids],
    "both": lambda ids: [BEGIN, *ids, END],
}


def write_rows(rows, kind=None, compression=None, wrap=lambda row: row):
    """Writes ./data as datasets.save_to_disk does, in batches of 7 rows."""
    table = pyarrow.table({"input_ids": pyarrow.array([wrap(list(map(int, row))) for row in rows], kind)})
    Path("data").mkdir()
    options = pyarrow.ipc.IpcWriteOptions(compression=compression)
    with pyarrow.ipc.new_stream("data/rows.arrow", table.schema, options=options) as stream:
        stream.write_table(table, max_chunksize=7)
    Path("data/state.json").write_text(json.dumps({"_data_files": [{"filename": "rows.arrow"}]}))


def write_files(*groups):
    Path("data").mkdir()
    for number, documents in enumerate(groups):
        write_documents(f"data/part-{number}", documents)


def write_sentences(documents):
    """As Megatron's --split-sentences does: a document is several sequences."""
    sentences = [np.array_split(document, min(3, len(document))) for document in documents]
    write_files([sentence for group in sentences for sentence in group])
    index, count = Path("data/part-0.idx").read_bytes(), sum(map(len, sentences))
    firsts = np.cumsum([0, *map(len, sentences)], dtype="<i8")
    Path("data/part-0.idx").write_bytes(
        index[:26] + struct.pack("<Q", len(firsts)) + index[34 : 34 + 12 * count] + firsts.tobytes()
    )


def cut(documents, size):
    joined = np.concatenate(documents)
    return np.split(joined, range(size, len(joined), size))


LISTED = {
    "token files": lambda documents: write_files(documents[:40], documents[40:41], documents[41:]),
    "sentences": write_sentences,
    "rows": write_rows,
    "rows with empty ones": lambda documents: write_rows([row for document in documents for row in (document, [])]),
    "large lists": lambda documents: write_rows(documents, pyarrow.large_list(pyarrow.int32())),
    "compressed rows": lambda documents: write_rows(documents, compression="zstd"),
    "nested rows": lambda documents: write_rows(documents, wrap=lambda row: [row]),
}
PACKED = {
    "one sequence": lambda documents: write_tokens("data/all", np.concatenate(documents)),
    "token files of one length": lambda documents: write_files(cut(documents, 20)),
    "rows of one length": lambda documents: write_rows(cut(documents, 20)),
    "whole documents in rows": lambda documents: write_rows(
        [np.concatenate(documents[start : start + 3]) for start in range(0, len(documents), 3)]
    ),
}


def assert_finds(config, lengths, *settings):
    job = job_for(config, "data.path=data", "data.val_path=", "data.document_mask=true", *MARKS, *settings)
    [samples] = Corpus(job.config, job.shape.vocab_size, shape=job.shape).training
    firsts = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
    assert len(samples) > 10
    for index in range(len(samples)):
        expected = np.maximum(firsts[16 * index : 16 * index + 16] - 16 * index, 0)
        assert samples.document_starts(index, samples[index]).tolist() == expected.tolist(), index


@pytest.mark.parametrize(
    ("form", "marks"),
    [(form, marks) for form in LISTED | PACKED for marks in MARKED if form in LISTED or marks != "no token"],
)
def test_each_way_to_store_documents(small_config, monkeypatch, form, marks):
    monkeypatch.setattr(data_file, "_SEARCH_BLOCK", 2)
    documents = list(map(MARKED[marks], DOCUMENTS))
    (LISTED | PACKED)[form](documents)
    assert_finds(small_config, list(map(len, documents)))


@pytest.mark.parametrize("kind", [None, pyarrow.list_(pyarrow.int32(), 5)])
def test_rows_of_one_length_with_no_token_inside_are_documents(small_config, kind, capsys):
    write_rows([[1, 2, 3, 4, 5]] * 50, kind)
    assert_finds(small_config, [5] * 50)
    assert "name it with model.overrides.eos_token_id" in capsys.readouterr().err


def test_chats_with_no_begin_token_stay_whole(small_config):
    """As Qwen's: each turn starts with one id, and ends with the model's end id and a line break."""
    start, line_break = 1, 2
    turns = [[start, *document, END, line_break] for document in DOCUMENTS]
    chats = [np.concatenate(turns[first : first + 3]) for first in range(0, len(turns), 3)]
    write_rows(chats)
    assert_finds(small_config, list(map(len, chats)))


def test_rows_of_several_documents_that_all_start_alike_are_no_chats(small_config):
    documents = [[1, *document, END] for document in DOCUMENTS]
    PACKED["whole documents in rows"](documents)
    assert_finds(small_config, list(map(len, documents)))


def test_rows_of_one_length_that_each_got_a_begin_token_are_no_conversations(small_config):
    rows = [[BEGIN, *row] for row in cut(list(map(MARKED["an end token"], DOCUMENTS)), 19)]
    write_rows(rows)
    ids = np.concatenate(rows)
    begins = sorted({*np.flatnonzero(ids == BEGIN), *np.flatnonzero(ids == END) + 1})
    assert_finds(small_config, np.diff(begins).tolist())


def test_a_resume_refuses_documents_that_begin_elsewhere(train):
    PACKED["one sequence"](list(map(MARKED["an end token"], DOCUMENTS)))
    settings = ["data.path=data", "data.val_path=", "data.document_mask=true", "train.stop_after_steps=1", *MARKS]
    train(*settings)
    with pytest.raises(InputError, match="its documents begin at other places"):
        train(*settings, "model.overrides.eos_token_id=7")


def test_an_end_token_does_not_cut_a_conversation_that_has_its_own_begin_token(small_config):
    chats = [[BEGIN, *document, END, *document, END] for document in DOCUMENTS]
    write_rows(chats)
    assert_finds(small_config, list(map(len, chats)))


def test_one_token_for_both_ends_makes_no_document_of_its_own(small_config):
    documents = list(map(MARKED["an end token"], DOCUMENTS))
    PACKED["one sequence"](documents)
    assert_finds(small_config, list(map(len, documents)), f"model.overrides.bos_token_id={END}")


def test_prepared_text_has_its_own_documents_whatever_the_model_calls_its_tokens(small_config):
    texts = [f"{'AB' * (number % 9)}{number}" for number in range(60)]  # A and B have the ids of BEGIN and END.
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert main(["prepare", "texts.jsonl", "--tokenizer=bytes", "--out=data"]) == 0
    assert_finds(small_config, [len(text) + 2 for text in texts], "model.overrides.vocab_size=258")


def test_data_with_no_sign_of_its_documents_is_refused_at_once(small_config, capsys):
    assert main(["train", f"--config={small_config}", "run.dir=run", "data.document_mask=true"]) == 2
    assert "model.overrides.eos_token_id" in capsys.readouterr().err and not Path("run/metrics.jsonl").exists()


def test_the_mask_belongs_to_the_run_and_a_branch_that_adds_it_keeps_its_position(train, tmp_path, capsys):
    *data, mask = masked_data(tmp_path)
    train(*data, "train.stop_after_steps=4")
    with pytest.raises(InputError, match="data.document_mask was False, is True"):
        train(*data, mask)
    train(*data, mask, "run.dir=branch", "checkpoint.resume=run/checkpoints/step-00000004")
    assert "read from its start" not in capsys.readouterr().out

    def evaluated(*settings):
        assert main(["eval", "branch", "--json", *settings]) == 0
        return json.loads(capsys.readouterr().out)["val_loss"]

    assert evaluated() == pytest.approx(metrics("branch")[-1]["val_loss"], abs=1e-5)
    assert evaluated("data.document_mask=false") != pytest.approx(evaluated(), abs=1e-3)
