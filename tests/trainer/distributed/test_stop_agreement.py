"""The agreement on a stop, between threads that play the ranks."""

import contextlib
import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from trainer.distributed.stop_agreement import StopAgreement


@pytest.fixture
def agree(monkeypatch):
    """Makes a rank's agreement, on a real TCP store."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)

    def agree(requested, ranks=8, model_copy=0, replica=0):
        cpu_group = types.SimpleNamespace(size=ranks, broadcast=lambda _: "job")
        return StopAgreement(cpu_group, requested, timedelta(seconds=60), model_copy=model_copy, replica=replica)

    return agree


@pytest.fixture
def replica(agree):
    """Makes the agreement of one of two replicas, which watches for stops until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda index, requested: stack.enter_context(agree(requested, ranks=2, model_copy=index, replica=index))


@pytest.mark.parametrize("seed", range(10))
def test_the_ranks_of_one_copy_run_the_same_micro_batches_whichever_one_is_asked(agree, seed):
    chance, collective = random.Random(seed), threading.Barrier(8, timeout=60)
    asked, during = chance.randrange(8), chance.randrange(1, 6)
    done = [0] * 8

    def rank(number):
        with agree(lambda: number == asked and done[number] >= during) as stop:
            while stop.may_begin():
                done[number] += 1
                collective.wait()
                time.sleep(chance.random() / 200)
            assert not stop.may_begin()

    with ThreadPoolExecutor(8) as ranks:
        list(ranks.map(rank, range(8)))
    assert set(done) in ({during}, {during + 1})


def test_a_replica_that_is_behind_does_not_catch_up_before_it_stops(replica):
    asked = threading.Event()
    ahead = replica(0, asked.is_set)
    behind = replica(1, lambda: False)
    assert all(ahead.may_begin() for _ in range(500)) and behind.may_begin()
    asked.set()
    assert not ahead.may_begin()
    behind._watcher.join(60)  # It hears of the stop while it works on its micro-batch.
    assert not behind.may_begin()


@pytest.mark.parametrize(
    ("begun", "updates"),
    [((4, 1), True), ((3, 3), True), ((3, 2), False)],
    ids=["one has begun the update", "all have begun the last micro-batch", "one has not"],
)
def test_replicas_all_make_an_update_or_none_does(replica, begun, updates):
    asked = threading.Event()
    replicas = [replica(index, asked.is_set) for index in range(2)]
    for stop, count in zip(replicas, begun, strict=True):
        stop.expect_update(3)
        assert all(stop.may_begin(update=place == 3) for place in range(count))
    asked.set()
    for stop, count in zip(replicas, begun, strict=True):
        assert all(stop.may_begin(update=place == 3) for place in range(count, 4)) == updates
        assert not stop.may_begin()


@pytest.mark.parametrize(
    ("begun", "ends_at"),
    [((4, 2, 0), (4, 2, 0)), ((4, 0, 0), (4, 1, 0)), ((6, 2, 3), (6, 6, 3))],
    ids=["between meetings", "one has not gathered the weights", "one has begun to sum the gradients"],
)
def test_a_copy_catches_up_only_to_where_it_meets_the_others_of_its_replica(agree, begun, ends_at):
    """Copies 0 and 1 make one replica, and meet in the first and the last of 6 micro-batches. Copy 2 is another."""
    asked = threading.Event()

    def run(stop, numbers):
        return sum(stop.may_begin(copies_meet=number in (0, 5)) for number in numbers)

    with contextlib.ExitStack() as stack:
        copies = [agree(asked.is_set, ranks=3, model_copy=index, replica=index // 2) for index in range(3)]
        for stop, count in zip(copies, begun, strict=True):
            stack.enter_context(stop).expect_update(6)
            assert run(stop, range(count)) == count
        asked.set()
        ended = [count + run(stop, range(count, 6)) for stop, count in zip(copies, begun, strict=True)]
        assert tuple(ended) == ends_at
        assert not any(stop.may_begin(update=True) for stop in copies)
