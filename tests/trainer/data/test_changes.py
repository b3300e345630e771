"""Token files that change under a run."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import faults
from tests.support.arrow import save_to_disk
from tests.support.in_process import QuietLink, job_for, single_rank
from tests.support.small import assert_same_curve, learnable_tokens, saved_steps, write_tokens
from trainer.data import digests, source
from trainer.errors import InputError, OutageError
from trainer.job import Attempts
from trainer.loop.train import train as train_on

TOKENS = learnable_tokens(300 * 1000, seed=0)


def write_shards(folder, count=300):
    for number, part in enumerate(np.array_split(TOKENS, count)):
        write_tokens(f"{folder}/{number:03d}", part)


def overwrite(path, at, count=1):
    with Path(path).open("r+b") as stream:
        stream.seek(at)
        stream.write(b"\x42\0" * count)


def swap(first, second):
    Path(first).rename("aside"), Path(second).rename(first), Path("aside").rename(second)


@pytest.mark.parametrize("change", [lambda: overwrite("d/002.bin", 700), lambda: swap("d/002.bin", "d/003.bin")])
def test_one_changed_file_among_hundreds_is_named_at_a_resume_and_a_new_split_is_not(train, change):
    write_shards("d"), write_shards("other", 7)
    train("data.path=d", "train.stop_after_steps=1")
    change()
    with pytest.raises(InputError, match="d/002.bin holds other tokens"):
        train("data.path=d")
    train("data.path=other", "train.stop_after_steps=1")
    assert saved_steps() == [1, 2]


def test_each_of_many_large_files_is_sampled_and_an_edit_between_the_samples_shows_by_its_time(monkeypatch, capsys):
    monkeypatch.setattr(digests, "_DIGEST_TOKENS", 1000)
    monkeypatch.setattr(digests, "_DIGEST_WINDOWS", 1)
    write_shards("d", 30)
    in_use = source.Source("d", "d")
    recorded = in_use.file_digests
    overwrite("d/001.bin", 4000)
    os.utime("d/001.bin", (1, 1))
    with pytest.raises(InputError, match="001.bin has changed"):
        in_use.read(10_000, 10_001)
    assert source.Source("d", "d").changed_file(recorded) is None
    assert "1 of 30 files have a new modification time, such as d/001.bin" in capsys.readouterr().err
    overwrite("d/017.bin", 4000, 3000)
    assert source.Source("d", "d").changed_file(recorded).endswith("017.bin")


@pytest.mark.parametrize(
    "change",
    [
        lambda: overwrite("train.bin", 100),
        lambda: os.truncate("train.bin", 100),
        lambda: Path(write_tokens("new", learnable_tokens(1121, seed=5)) + ".bin").replace("train.bin"),
    ],
    ids=["overwritten", "cut short", "replaced"],
)
def test_a_change_in_mid_run_is_named_and_the_steps_before_it_are_saved(
    train, small_config, unbroken, monkeypatch, change
):
    def restore():
        for name in ("train.bin", "train.idx"):
            shutil.copy(Path(small_config).with_name(name), name)

    restore()
    with monkeypatch.context() as patches, pytest.raises(InputError, match="train.bin has (changed|been cut short)"):
        faults.before_step(lambda step, *_: step == 3 and change(), patches.setattr)
        train("data.path=train", "checkpoint.every_steps=0")
    assert saved_steps()[0] in (3, 4, 5)  # Two batches are read ahead.
    restore()
    faults.before_step(lambda *_: os.utime("train.bin"), monkeypatch.setattr)  # That alone is no change.
    train("data.path=train")
    assert_same_curve("run", unbroken, tolerance=0)


def test_a_changed_arrow_file_is_noticed_too():
    save_to_disk("d", np.arange(160).reshape(20, 8))
    opened = source.Source("d", "d")
    assert len(opened.file_digests) == 2
    path = Path("d/data-00001-of-00002.arrow")
    path.write_bytes(path.read_bytes().replace(np.int32([150, 151]).tobytes(), bytes(8)))
    os.utime(path, (1, 1))
    assert opened.read(0, 80).tolist() == list(range(80))
    with pytest.raises(InputError, match="00002.arrow has changed"):
        opened.read(70, 90)


def test_a_touched_file_does_not_hide_a_change_in_the_next_one():
    write_shards("d", 2)
    opened = source.Source("d", "d")
    assert len(opened.file_digests) == 2
    overwrite("d/001.bin", 0)
    for path in ("d/000.bin", "d/001.bin"):
        os.utime(path, (1, 1))
    with pytest.raises(InputError, match="001.bin has changed"):
        opened.read(0, len(TOKENS))


def test_a_mask_may_be_touched_and_is_refused_at_each_read_once_it_has_changed():
    write_tokens("d/a", TOKENS[:100])
    Path("d/a.mask").write_bytes(b"\1" * 100)
    opened = source.Source("d", "d")
    assert len(opened.file_digests) == 1
    os.utime("d/a.mask", (1, 1))
    assert opened.counted(0, 100).all()
    overwrite("d/a.mask", 10)
    for _ in range(2):
        with pytest.raises(InputError, match="a.mask has changed"):
            opened.counted(0, 100)


def test_threads_that_open_the_same_files_read_their_own_tokens():
    write_shards("d", 600)  # More than are kept open.
    opened = source.Source("d", "d")
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(lambda _: np.array_equal(opened.read(0, len(TOKENS)), TOKENS), range(12)))


def test_data_that_a_restart_cannot_find_is_an_outage_and_no_mistake(small_config):
    job = replace(job_for(small_config, "run.dir=run", "data.path=not/mounted"), attempts=Attempts(began_after=0))
    with single_rank(job) as groups, pytest.raises(OutageError, match="does not exist"):
        train_on(job, groups, QuietLink())
