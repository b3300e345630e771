"""No padded or masked position of an Arrow data set is trained on in silence."""

import numpy as np
import pyarrow
import pytest

from tests.support.arrow import save_columns
from trainer.data.source import Source
from trainer.errors import InputError

IDS = np.arange(1, 9 * 16 + 1).reshape(9, 16)


def read_all(**columns):
    """Returns the ids that count."""
    save_columns("set", **{"input_ids": IDS.tolist()} | columns)
    source = Source("set", "set")
    return source.read(0, source.length)[source.counted(0, source.length)]


@pytest.mark.parametrize("row", [0, 4, 8])
@pytest.mark.parametrize(
    ("column", "kept", "masked", "kind"),
    [
        ("labels", None, -100, pyarrow.list_(pyarrow.int64())),
        ("attention_mask", 1, 0, pyarrow.list_(pyarrow.int8())),
        ("attention_mask", True, False, pyarrow.large_list(pyarrow.bool_())),
        ("completion_mask", 1, 0, pyarrow.list_(pyarrow.int64(), 16)),
        ("label_ids", None, -100, pyarrow.list_(pyarrow.int32())),
        ("assistant_masks", True, None, pyarrow.list_(pyarrow.bool_())),
        ("loss_mask", 1.0, 0.0, pyarrow.list_(pyarrow.float32())),
    ],
)
def test_one_masked_position_in_any_row_does_not_count(row, column, kept, masked, kind):
    values = [[kept or index for index in ids] for ids in IDS.tolist()]
    values[row][9] = masked
    assert read_all(**{column: pyarrow.array(values, kind)}).tolist() == np.delete(IDS, 16 * row + 9).tolist()


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"prompt_mask": (IDS % 16 > 3).tolist()}, "prompt_mask column, but what a 0 means there is not known"),
        ({"labels": np.where(IDS % 16, IDS + 1, -100).tolist()}, "Do not shift them"),
        ({"labels": [[5, -100]] * 9}, "its rows are not as long"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_refused(columns, reason):
    with pytest.raises(InputError, match=f"rows 1 to 3, .*{reason}"):
        read_all(**columns)


def test_text_whose_last_row_is_padded_stays_one_stream():
    ids = np.arange(1, 40 * 16 + 1).reshape(40, 16)
    assert len(read_all(input_ids=ids.tolist(), attention_mask=(ids < 636).tolist())) == 635
    assert not Source("set", "set").has_examples


def test_columns_that_mask_nothing_are_harmless(capsys):
    documents = np.broadcast_to(np.arange(16) // 4 + 1, IDS.shape).tolist()
    ids = read_all(
        labels=IDS.tolist(), attention_mask=documents, special_tokens_mask=(IDS * 0).tolist(), a_mask=[0] * 9
    )
    assert ids.tolist() == IDS.ravel().tolist() and not capsys.readouterr().err


def test_a_nested_mask_counts_and_a_category_for_each_row_does_not():
    ids = read_all(attention_mask=[[[1] * 15 + [0]]] * 9, labels=pyarrow.array(["a"] * 9).dictionary_encode())
    assert ids.tolist() == IDS[:, :15].ravel().tolist()


def test_ids_that_are_no_lists_are_named():
    with pytest.raises(InputError, match="input_ids of type int64"):
        read_all(input_ids=[1, 2])
