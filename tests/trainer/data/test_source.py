from pathlib import Path

import numpy as np
import pytest

from tests.support.arrow import save_to_disk
from tests.support.in_process import job_for
from tests.support.small import assert_same_curve, write_index, write_tokens
from trainer.data.corpus import Corpus, Samples
from trainer.data.s3_listing import S3Listing
from trainer.data.source import Source
from trainer.errors import InputError


def source(path):
    return Source(str(path), str(path))


def corpus(*settings, vocab_size=1000):
    return Corpus(job_for("tiny", "data.seq_len=4", *settings).config, vocab_size)


def test_a_folder_is_one_stream_whose_fingerprint_ignores_paths_splits_and_types():
    tokens = np.arange(5000) % 251
    write_tokens("whole/a", tokens)
    for name, part, dtype in [("a.1", tokens[:7], "uint8"), ("b", [], "int32"), ("c", tokens[7:], "int64")]:
        write_tokens(f"split/{name}", part, dtype)
    assert source("split").read(3, 4000).tolist() == tokens[3:4000].tolist()
    assert len({source(path).fingerprint for path in ("whole", "whole/a", "whole/a.bin", "split")}) == 1
    assert source(write_tokens("other", np.roll(tokens, 1))).fingerprint != source("whole").fingerprint


def test_sample_i_starts_at_i_times_seq_len():
    samples = Samples.of(source(write_tokens("a", range(12))), seq_len=4, vocab_size=12)
    assert [samples[index].tolist() for index in range(len(samples))] == [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8]]


def test_the_end_of_a_five_gigabyte_file_is_read_correctly():
    length = 2_500_000_001
    with Path("big.bin").open("wb") as stream:
        stream.seek(2 * (length - 5))
        stream.write(np.array([1, 2, 3, 4, 5], np.uint16).tobytes())
    write_index("big", [2**31 - 1, length - 2**31 + 1], "uint16")
    samples = Samples.of(source("big"), seq_len=4, vocab_size=6)
    assert samples[len(samples) - 1].tolist() == [1, 2, 3, 4, 5]


def test_special_ids_need_the_full_vocabulary():
    write_tokens("a", [5, 128001, 7, 8, 9], "int32")
    assert len(corpus("data.path=a", vocab_size=128256).training[0]) == 1
    with pytest.raises(InputError, match="token id 128001.*0 to 127999"):
        corpus("data.path=a", vocab_size=128000)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("a.bin").write_bytes(b"\0" * 10), "a.bin has 10 bytes, but its index describes 40"),
        (lambda: Path("a.idx").write_bytes(Path("a.idx").read_bytes()[:-3]), "a.idx is truncated"),
        (lambda: Path("a.idx").write_text("hello"), "not a Megatron index"),
        (lambda: Path("a.idx").unlink(), "needs its .idx"),
        (lambda: write_tokens("a", [1, 2]), "too few for data.seq_len"),
        (lambda: write_tokens("a", [-1] * 9, "int32"), "token id -1"),
    ],
)
def test_bad_files_are_refused(damage, message):
    write_tokens("a", range(20))
    damage()
    with pytest.raises(InputError, match=message):
        corpus("data.path=a")


def test_raw_text_is_pointed_to_prepare():
    Path("a.txt").write_text("hello")
    with pytest.raises(InputError, match="trainer prepare"):
        corpus("data.path=a.txt")


def test_training_never_sees_the_held_out_fraction():
    write_tokens("a", range(401))
    data = corpus("data.path=a", "data.val_fraction=0.07")
    held_out = [token for samples in data.held_out for row in samples for token in row[1:].tolist()]
    assert held_out == list(range(373, 401))
    assert set(data.read(range(500))[:, 1:].flatten().tolist()) == set(range(1, 373))


def test_max_samples_is_shared_out_among_the_sources():
    for name, samples in {"a": 2, "b": 50, "c": 50}.items():
        write_tokens(name, range(4 * samples + 1))
    data = corpus("data.path=a", "data.val_path=[a, b, c]", "eval.max_samples=21")
    assert [len(samples) for samples in data.held_out] == [2, 9, 10]


def test_an_arrow_data_set_is_the_same_stream_as_token_files():
    tokens = np.arange(160)
    save_to_disk("splits/train", tokens.reshape(20, 8))
    Path("splits/dataset_dict.json").write_text('{"splits": ["train"]}')
    assert source("splits/train").read(5, 155).tolist() == tokens[5:155].tolist()
    assert source("splits").fingerprint == source(write_tokens("a", tokens)).fingerprint
    with pytest.raises(InputError, match="several splits"):
        Corpus(job_for("tiny", "data.path=a", "data.val_path=splits").config, 258)


def test_an_arrow_data_set_that_is_truncated_or_all_padding_is_refused():
    save_to_disk("padded", np.ones((4, 8), int), mask=0)
    with pytest.raises(InputError, match="Its masks count no token"):
        Corpus(job_for("tiny", "data.path=padded", "data.val_fraction=0").config, 258)
    save_to_disk("cut", np.ones((4, 8), int))
    victim = Path("cut/data-00001-of-00002.arrow")
    victim.write_bytes(victim.read_bytes()[:-8])
    with pytest.raises(InputError, match="00002.arrow is truncated"):
        source("cut")


def test_a_copy_from_s3_is_fetched_once_and_trains_alike(s3, train, small_config, unbroken):
    for path in Path(small_config).parent.glob("*.[bi][id][nx]"):
        s3.put(f"data/{path.stem}/{path.name}", path.read_bytes())
    remote = [f"data.path={s3.url}/data/train", f"data.val_path={s3.url}/data/val/val", "data.fetch=copy"]
    train(*remote, "train.stop_after_steps=5")
    s3.fails = lambda method, path: method == "GET" and path.endswith(".bin")
    train(*remote)
    assert_same_curve("run", unbroken, tolerance=0)


def test_a_training_folder_that_includes_the_held_out_one_is_refused(train):
    write_tokens("d/a", range(40)), write_tokens("d/val/b", range(20, 60))
    assert source("d").length == 80
    with pytest.raises(InputError, match=r"includes text that the run trains on, in .*b\.bin"):
        train("data.path=d", "data.val_path=d/val")


def test_a_folder_includes_linked_folders_but_not_hidden_ones_or_a_disks_lost_and_found():
    write_tokens("d/a", [1, 2]), write_tokens("elsewhere/b", [3, 4]), write_tokens("d/lost+found/c", [5])
    write_tokens("d/.snapshot/daily/a", [1, 2]), write_tokens("d/._a", [6])
    Path("d/linked").symlink_to("../elsewhere")
    data = source("d")
    assert data.read(0, data.length).tolist() == [1, 2, 3, 4]


def test_a_hidden_folder_is_not_entered():
    write_tokens("d/a", [1, 2])
    Path("d/.snapshot").mkdir()
    Path("d/.snapshot/circle").symlink_to("..")
    Path("d/.#notes.txt").symlink_to("user@host.123")  # An editor's lock.
    assert source("d").length == 2


@pytest.mark.parametrize("target", ["/not/mounted", "more"])
def test_a_broken_link_to_a_subfolder_is_refused(target):
    write_tokens("d/a", [1, 2])
    Path("d/more").symlink_to(target)
    with pytest.raises(InputError, match=f"d/more is a link to {target}"):
        source("d")


def test_hidden_files_in_s3_are_not_fetched(s3):
    for name in ("a.bin", "a.idx", "._a.bin", ".old/a.bin", ".old/a.idx"):
        s3.put(f"data/{name}", b"tokens")
    assert sorted(S3Listing.of(f"{s3.url}/data").objects) == ["a.bin", "a.idx"]
