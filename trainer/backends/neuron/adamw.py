"""AdamW as one XLA graph that serves every step of a run. Muon's update joins that graph."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch_xla

from trainer.config.schema import OptimConfig
from trainer.job.optimizer_state import MOMENTS, MOMENTUM
from trainer.optim.clip import Clipping
from trainer.optim.muon import MuonSettings

ClipAndCheck = Callable[[list[torch.Tensor], torch.Tensor], Clipping]
StepMuon = Callable[[list[torch.Tensor], MuonSettings], None]


class Traits(NamedTuple):
    """How the optimizer treats one shard."""

    is_decayed: bool
    is_vocabulary: bool  # Any other weight stands still under `train.only=embeddings`, and has its own step count.
    is_by_muon: bool


class _Update(NamedTuple):
    """What the shards with one step count have in common, on the device."""

    applies: torch.Tensor
    step_size: torch.Tensor
    correction: torch.Tensor  # Adam's, of the second moment's bias.


def settings_vector(optim: OptimConfig, lr: float, clip_norm: float, updates_all: bool) -> torch.Tensor:
    """Packs the step's settings into one tensor, so that no value of them causes a compile.

    XLA bakes a Python number into the graph when it rounds to 0 or 1, as PyTorch's bias correction does late in a run.
    """
    beta1, beta2 = optim.betas
    kept = 1 - lr * optim.weight_decay
    return torch.tensor([lr, kept, beta1, 1 - beta1, beta2, 1 - beta2, optim.eps, clip_norm, float(updates_all)])


class DeviceAdamW(torch.optim.Optimizer):
    """The optimizer inside ZeRO-1, which hands it this rank's fp32 shards and their summed gradients."""

    def __init__(self, params: Iterable[Any], *, traits: list[Traits]) -> None:
        super().__init__(params, {})
        self.traits = traits
        self.shards: list[torch.Tensor] = self.param_groups[0]["params"]
        device = self.shards[0].device
        # Made now rather than in the first step, which would then need a graph of its own.
        self.updates = torch.zeros(2).to(device)  # Those of the embedding and the head, and those of the rest.
        for shard, of_shard in zip(self.shards, traits, strict=True):
            kinds = (MOMENTUM,) if of_shard.is_by_muon else MOMENTS
            self.state[shard] = {kind: torch.zeros(shard.shape).to(device) for kind in kinds}

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: None, settings: torch.Tensor, clip_and_check: ClipAndCheck, step_muon: StepMuon
    ) -> None:
        """Applies one update. `settings` is what `settings_vector` has made."""
        lr, kept, beta1, rest1, beta2, rest2, eps, clip_norm, updates_all = settings.unbind()
        gradients = [shard.grad for shard in self.shards if shard.grad is not None]
        self.report, divisor, finite = clip_and_check(gradients, clip_norm)
        vocabulary_updates, other_updates = self.updates.unbind()

        def next_update(updates: torch.Tensor, applies: torch.Tensor) -> _Update:
            count = updates + 1
            return _Update(applies, step_size=lr / (1 - beta1**count), correction=(1 - beta2**count).sqrt())

        of_vocabulary = next_update(vocabulary_updates, finite)
        of_the_rest = next_update(other_updates, finite & (updates_all > 0))
        for shard, gradient, traits in zip(self.shards, gradients, self.traits, strict=True):
            if traits.is_by_muon:
                continue
            update = of_vocabulary if traits.is_vocabulary else of_the_rest
            mean, variance = (self.state[shard][kind] for kind in MOMENTS)
            gradient = gradient / divisor
            new_mean = mean * beta1 + gradient * rest1
            new_variance = variance * beta2 + gradient * gradient * rest2
            change = update.step_size * new_mean / (new_variance.sqrt() / update.correction + eps)
            new_weight = (shard * kept if traits.is_decayed else shard) - change
            # Skipping is a choice between values, so it needs no read by the host and no second graph.
            for old, new in ((shard, new_weight), (mean, new_mean), (variance, new_variance)):
                old.copy_(torch.where(update.applies, new, old))
        self.updates.add_(torch.stack([of_vocabulary.applies, of_the_rest.applies]).float())
        # torch-xla 2.9 orders collectives through a number, which a NaN gradient has made NaN. ZeRO-1's all-gathers
        # would add it to the weights. They wait for the earlier collectives anyway, through `finite`, so start afresh.
        torch_xla._XLAC._set_all_reduce_token(str(self.updates.device), None)
        # Muon's collectives wait in the same way, and send zeros in place of gradients that are not finite.
        step_muon(gradients, MuonSettings(lr=lr, kept=kept, divisor=divisor, applies=of_the_rest.applies))
