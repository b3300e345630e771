"""Process groups whose ranks are threads, for layouts with more ranks than the tests can start processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from trainer.backends.native import collectives


class Meeting:
    """Where the members of one group meet. It counts the bytes that they would send to each other."""

    def __init__(self, size):
        self.size = size
        self.offered = [None] * size
        self.barrier = threading.Barrier(size, timeout=60)
        self.sent_bytes = [0] * size
        self.most_values = 0  # In any tensor that a collective takes or gives.


class Member:
    """One rank's view of a group, in place of a ProcessGroup."""

    def __init__(self, meeting, rank):
        self.meeting = meeting
        self._rank = rank

    def size(self):
        return self.meeting.size

    def rank(self):
        return self._rank

    def of_all(self, tensor, bytes_to_each):
        """Returns the tensor that each member has offered."""
        assert tensor.is_contiguous(), "NCCL would refuse it"
        meeting = self.meeting
        meeting.sent_bytes[self._rank] += (meeting.size - 1) * bytes_to_each
        meeting.offered[self._rank] = tensor.clone()
        meeting.barrier.wait()
        tensors = list(meeting.offered)
        meeting.barrier.wait()
        return tensors


def patch_collectives(monkeypatch):
    """Makes the collectives of the native backend's exchanges take a `Member` as their group."""

    def all_to_all_single(received, parts, group):
        of_all = group.of_all(parts, parts[0].nbytes)
        received.copy_(torch.stack([of_one[group.rank()] for of_one in of_all]))

    def broadcast(tensor, group, group_src):
        sent = tensor.nbytes if group.rank() == group_src else 0
        tensor.copy_(group.of_all(tensor, sent)[group_src])

    def all_gather(whole, part, group):
        group.meeting.most_values = max(group.meeting.most_values, whole.numel())
        whole.copy_(torch.cat(group.of_all(part, part.nbytes)))

    def reduce_scatter(part, whole, group):
        group.meeting.most_values = max(group.meeting.most_values, whole.numel())
        part.copy_(sum(group.of_all(whole, part.nbytes)).chunk(group.size())[group.rank()])

    monkeypatch.setattr(dist, "all_to_all_single", all_to_all_single)
    monkeypatch.setattr(dist, "broadcast", broadcast)
    monkeypatch.setattr(collectives, "all_gather", all_gather)
    monkeypatch.setattr(collectives, "reduce_scatter", reduce_scatter)


def on_threads(work, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(work, ranks))
