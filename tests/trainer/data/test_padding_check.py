"""Arrow rows that are padded, with no mask for the padding."""

import numpy as np
import pytest

from entrypoint.cli import main
from tests.support.arrow import save_columns
from tests.support.in_process import job_for, without_data_checks
from tests.support.small import assert_same_curve
from trainer.data.corpus import Corpus
from trainer.data.padding_check import check_padding
from trainer.errors import InputError

TEXT = 1 + np.arange(40 * 32).reshape(40, 32) % 61
IS_PADDING = np.arange(32) >= np.random.default_rng(0).integers(8, 33, (40, 1))
PADDED = np.where(IS_PADDING, 0, TEXT)


def check(**columns):
    save_columns("set", **{name: values.tolist() for name, values in columns.items()})
    job = job_for("tiny", "data.path=set", "data.seq_len=32", "data.val_fraction=0")
    return check_padding(Corpus(job.config, 258).training)


@pytest.mark.parametrize(
    "columns",
    [
        {"input_ids": PADDED},
        {"input_ids": PADDED[:, ::-1]},
        {"input_ids": PADDED, "attention_mask": np.ones_like(PADDED), "labels": PADDED},
        {"input_ids": PADDED, "labels": np.where(np.arange(32) < 4, -100, PADDED)},
    ],
    ids=["right", "left", "masks that cover nothing", "only the prompt is masked"],
)
def test_plain_padding_is_refused(columns):
    with pytest.raises(InputError, match="run of id 0. That is padding.*attention_mask"):
        check(**columns)


def test_masked_padding_passes():
    assert check(input_ids=PADDED, attention_mask=~IS_PADDING) == []


@pytest.mark.parametrize("rows", ["indented code", "the last row"])
def test_runs_that_may_be_text_only_draw_a_warning(rows):
    place = np.arange(TEXT.size).reshape(TEXT.shape)
    is_run = place % 13 < 5 if rows == "indented code" else place >= TEXT.size - 20
    [warning] = check(input_ids=np.where(is_run, 0, TEXT))
    assert "If that is padding" in warning


def test_a_new_run_and_eval_refuse_it_and_a_stored_run_goes_on_with_its_own_losses(train, unbroken, capsys):
    save_columns("set", input_ids=PADDED.tolist())
    settings = ["data.path=set", "train.max_steps=4"]
    with pytest.raises(InputError, match="That is padding"):
        train(*settings)
    assert main(["eval", str(unbroken), "data.val_path=set"]) == 2
    with without_data_checks():
        train(*settings, "run.dir=whole")
        train(*settings, "train.stop_after_steps=2")
    train(*settings)
    assert_same_curve("run", "whole", tolerance=0)
    assert "The run began with these rows" in capsys.readouterr().err
