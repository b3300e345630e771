"""The slowest requests are repeated, and only those."""

import itertools
import threading
import time

import pytest

from trainer.storage import hedging
from trainer.storage.hedging import Hedger


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(hedging, "_FIRST_PATIENCE_S", 0.001)
    monkeypatch.setattr(hedging, "_SHORTEST_PATIENCE_S", 0.001)


def test_a_request_that_hangs_is_overtaken_by_its_repeat():
    copies = itertools.count(1)
    released = threading.Event()

    def request():
        number = next(copies)
        if number == 1:
            released.wait()
        return number

    assert Hedger().run(request) == 2
    released.set()


def test_a_server_that_is_slow_for_all_gets_one_repeat_in_twenty(monkeypatch):
    monkeypatch.setattr(hedging, "_SLOW_FACTOR", 0)
    made = []

    def request():
        made.append(None)
        time.sleep(0.005)

    hedger = Hedger()
    for _ in range(100):
        hedger.run(request)
    assert 100 < len(made) <= 100 + 1 + 5


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        Hedger().run(lambda: 1 / 0)
