"""One training step on the device: the forward and backward passes, the ranks' vote, and the update."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trainer.backends.base import Backend
from trainer.backends.groups import RankGroups
from trainer.backends.runner import StepWork
from trainer.batches import Batch, MicroBatch
from trainer.evaluation.loss_sums import LossSums
from trainer.util.batched import batched
from trainer.util.stopwatch import Stopwatch

WARM_UP_STEPS = 2  # The steps of a start, or of a phase, that may compile.
_MICRO_BATCHES_IN_A_READ = 16  # In an evaluation. The device idles while the host reads, and the unread take memory.


@dataclass(frozen=True, kw_only=True)
class Update:
    """A step whose work has been handed to the device."""

    step: int
    lr: float
    report: torch.Tensor  # What `Backend.update` has returned, still on the device.
    attended: float  # The share of causal attention that the document mask leaves, in this rank's samples.
    save_is_overdue: bool  # By the clock of any rank.


@dataclass(frozen=True)
class Dropped:
    """A step that was not applied, because of a stop or of unreadable data. The weights and moments are untouched."""

    is_unreadable: bool  # Whether any rank could not read its batch.
    error: Exception | None  # Why this rank could not.


class StepGate:
    """What a step asks of the loop while it runs. This one never stops it."""

    def begin_step(self, micro_batches: int) -> None:
        pass

    def may_begin_micro_batch(self, copies_meet: bool) -> bool:
        """`copies_meet` says whether the copies of the model in a replica may share a collective in it."""
        return True

    def may_update(self) -> bool:
        """All ranks must give the same answer."""
        return True

    def save_is_overdue(self) -> bool:
        return False


class _Vote(NamedTuple):
    """The three numbers that the ranks add up in each step, or one rank's part of them.

    The last two are flags. Clocks and disks differ between ranks, so a flag that any rank raises holds for all.
    """

    counted_tokens: float
    unreadable: float
    save_is_overdue: float


@dataclass(frozen=True)
class TrainStep:
    backend: Backend
    groups: RankGroups
    clock: Stopwatch
    heartbeat: Callable[[], None]  # Tells the entrypoint that this rank is alive.

    def run(self, batch: Batch, step: int, lr: float, gate: StepGate) -> Update | Dropped:
        """Trains on this rank's share of a step. All ranks get the same kind of result."""
        self.heartbeat()
        if batch.is_given_up:
            return Dropped(is_unreadable=False, error=None)

        # The loss is to be the mean over the step's tokens. The backend averages gradients over dp x cp ranks, so a
        # rank's sum is scaled by dp x cp / tokens. `expected_tokens` is summed over all ranks, and so is
        # tokens x world_size / dp. That gives the scale below.
        layout = self.groups.layout
        expected_tokens = self._expected_tokens(batch)
        scale = _ratio(layout.cp * layout.world_size, expected_tokens)
        tally, vote = self._forward_and_backward(batch, scale, gate)
        if vote.unreadable or not gate.may_update():
            return Dropped(bool(vote.unreadable), batch.error)

        if vote.counted_tokens != expected_tokens:  # Some labels of plain text were masked.
            correction = _ratio(expected_tokens, vote.counted_tokens)
            self.backend.scale_gradients(correction)
            tally = tally * torch.tensor([correction]).to(self.groups.device)

        # The device clips the gradients, and skips the step if they are not finite.
        report = self.backend.update(tally, lr)
        return Update(
            step=step, lr=lr, report=report, attended=batch.attended, save_is_overdue=bool(vote.save_is_overdue)
        )

    def run_and_wait(self, batch: Batch, step: int, lr: float) -> None:
        """Runs a step that nothing can stop, and waits for its result, as precompiling and `tune` do."""
        update = self.run(batch, step, lr, StepGate())
        assert isinstance(update, Update)
        self.backend.read([update.report])

    def _expected_tokens(self, batch: Batch) -> float:
        """Returns how many labels should count, summed over all ranks, as the vote sums them."""
        if not batch.has_examples:
            return self.groups.layout.world_size * batch.labels.numel()
        # Counting the labels of examples first spares the update a second graph, which rescales.
        with self.clock.timing("vote"):
            [tokens] = self.groups.cpu_group.sum([batch.counted_tokens])
        return tokens

    def _forward_and_backward(self, batch: Batch, scale: float, gate: StepGate) -> tuple[torch.Tensor, _Vote]:
        """Runs the micro-batches until the gate refuses one. Returns this rank's tally of losses, and the vote.

        The vote overlaps the last micro-batch, so only a rank that is far ahead waits for it. That rank could
        otherwise begin the update, and commit the others to a long step in spite of a stop.
        """
        micro_batches = len(batch.tokens)
        gathers_once = self.backend.runner.workload.gathers_once_a_step
        wait_for_vote = None

        def start_vote() -> Callable[[], list[float]]:
            own = _Vote(batch.counted_tokens, batch.error is not None, gate.save_is_overdue())
            return self.groups.cpu_group.start_sum(own)

        def may_begin(number: int) -> bool:
            nonlocal wait_for_vote
            is_last = number + 1 == micro_batches
            copies_meet = number == 0 or is_last or not gathers_once
            if not gate.may_begin_micro_batch(copies_meet):
                return False
            if is_last:
                wait_for_vote = start_vote()
            return True

        gate.begin_step(micro_batches)
        tally = self.backend.runner.train(StepWork(batch, scale, may_begin, self.heartbeat))
        with self.clock.timing("vote"):
            if wait_for_vote is None:  # A stop has come before the last micro-batch.
                wait_for_vote = start_vote()
            return tally, _Vote(*wait_for_vote())

    def evaluate(self, parcels: Iterable[Iterable[MicroBatch]], sums: LossSums) -> None:
        """Runs the forward pass alone on this rank's micro-batches, and fills the empty `sums` from all ranks.

        They come in parcels. The device has finished each before the next is asked for, so the host may wait there.
        """
        for micro_batches in parcels:
            self._add_losses(micro_batches, sums)
            # A rank that began to gather the next parcel's weights would commit slower ones to the rest of this one.
            self.groups.cpu_group.barrier()
        self.groups.cpu_group.sum_in_place(sums.values)

    @torch.no_grad()
    def _add_losses(self, micro_batches: Iterable[MicroBatch], sums: LossSums) -> None:
        backend = self.backend
        device_wait_s = self.clock["device"]
        unread = backend.runner.evaluate(micro_batches, self.heartbeat)
        for evaluated in batched(unread, _MICRO_BATCHES_IN_A_READ):
            on_host = backend.read([each.losses for each in evaluated])
            if backend.partition.rank:  # The ranks of a tensor-parallel group have the same losses.
                continue
            for (micro_batch, _), losses in zip(evaluated, on_host, strict=True):
                labels = backend.own_positions(micro_batch.labels)
                slots = backend.own_positions(torch.from_numpy(micro_batch.slots))
                sums.add(losses.numpy(), labels.numpy(), slots.numpy())
        self.clock["device"] = device_wait_s  # That name is for the waits within steps.
        backend.end_evaluation()


def _ratio(numerator: float, tokens: float) -> float:
    """A step that counts no token has no loss. A NaN makes the device skip it."""
    return numerator / tokens if tokens else math.nan
