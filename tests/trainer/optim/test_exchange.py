"""The exchange that gathers, with a thread for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from trainer.optim import exchange
from trainer.optim.exchange import GatheringExchange

RANKS = 5


class Threads:
    """Collectives among threads. It notes the size of the largest tensor that passes through."""

    def __init__(self):
        self.offered = [None] * RANKS
        self.barrier = threading.Barrier(RANKS, timeout=60)
        self.most_values = 0

    def exchange_of(self, rank):
        def of_all(tensor):
            self.offered[rank] = tensor
            self.barrier.wait()
            tensors = list(self.offered)
            self.barrier.wait()
            return tensors

        def all_gather(part):
            return self.noted(torch.cat(of_all(part)))

        def reduce_scatter(whole):
            return sum(of_all(self.noted(whole))).chunk(RANKS)[rank]

        return GatheringExchange(RANKS, rank, torch.device("cpu"), all_gather, reduce_scatter)

    def noted(self, tensor):
        self.most_values = max(self.most_values, tensor.numel())
        return tensor


@pytest.mark.parametrize("things", [1, 3, RANKS])
def test_each_thing_reaches_its_rank_and_comes_back_unrounded_in_slices_of_bounded_size(monkeypatch, things):
    monkeypatch.setattr(exchange, "GATHERED_VALUES", 100)
    parts = torch.randn(RANKS, things, 7, 11).bfloat16()  # By rank and thing.
    threads = Threads()

    def there_and_back(rank):
        own = threads.exchange_of(rank)
        collected = own.collect(parts[rank])
        return collected, own.hand_back(-collected, things)

    with ThreadPoolExecutor(RANKS) as pool:
        results = list(pool.map(there_and_back, range(RANKS)))
    for rank, (collected, returned) in enumerate(results):
        expected = parts[:, rank] if rank < things else torch.zeros_like(parts[:, 0])
        assert torch.equal(collected, expected)
        assert torch.equal(returned, -parts[rank])
    assert threads.most_values <= 100
