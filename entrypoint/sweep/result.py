"""What a run has reached at the end of its schedule: all that a sweep needs to rank it."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from entrypoint.report.summary import Summary
from entrypoint.sweep.definition import TRAIN_LOSS
from trainer.checkpoint.manifest import Manifest
from trainer.config.phases import config_at
from trainer.data.segments import streams_at_end
from trainer.metric_table import MEASURED_ON, Record, readings

_LAST_SHARE = 0.1  # Of a run's steps. Their mean loss has far less noise than the last step's.
_FEWEST_LOSSES_FOR_AN_ERROR = 5
_AS_GOOD_AS_A_GUESS = 1e-3  # In nats.


@dataclass(frozen=True)
class FinalScore:
    value: float | None  # None if it is not finite.
    data: str  # A digest of what it was measured on.


@dataclass(frozen=True, kw_only=True)
class Result:
    scores: dict[str, FinalScore]  # By their flat names.
    train_loss_error: float | None  # The standard error of TRAIN_LOSS. None if too few steps were logged to tell.
    ends_in_a_spike: bool
    steps: int
    tokens: int
    training_s: float
    seed: int
    has_repeated_data: bool  # Until a sample comes again, its training loss is a loss on unseen text.
    training_data: Any  # As the checkpoint identifies its files.
    model: dict[str, Any]

    @classmethod
    def of(cls, summary: Summary, manifest: Manifest, late_evaluation: Record | None) -> "Result":
        """`manifest` is that of the run's last step."""
        losses = _last_losses(summary)
        train_loss = FinalScore(statistics.fmean(losses) if losses else None, _training_mix(manifest))
        streams = streams_at_end(manifest.history).values()
        return cls(
            scores={TRAIN_LOSS: train_loss} | _final_scores(summary, manifest, late_evaluation),
            train_loss_error=_standard_error(losses),
            ends_in_a_spike=not summary.saved[0].good,
            steps=manifest.step,
            tokens=summary.newest("tokens") or 0,
            training_s=summary.training_s,
            seed=manifest.run_config.run.seed,
            has_repeated_data=any(stream.drawn > stream.samples for stream in streams),
            training_data=manifest.data["data.path"],
            model=manifest.model,
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Result":
        scores = {name: FinalScore(**score) for name, score in fields["scores"].items()}
        others = {name: value for name, value in fields.items() if name != "scores"}
        return cls(scores=scores, **others)

    def value_of(self, metric: str) -> float | None:
        score = self.scores.get(metric)
        return score.value if score else None

    def beats_a_blind_guess(self, loss_name: str) -> bool:
        loss = self.value_of(loss_name)
        blind_guess = math.log(self.model["vocab_size"])
        return loss is not None and loss <= blind_guess - _AS_GOOD_AS_A_GUESS

    def sign_of_divergence(self) -> str | None:
        """A run can diverge and still come to its last step, since by default a spike only draws a warning."""
        if self.ends_in_a_spike and not self.beats_a_blind_guess(TRAIN_LOSS):
            return "Its loss has spiked, and ends no better than a blind guess."
        if "val_loss" in self.scores and self.value_of("val_loss") is None:
            return "Its last held-out loss is not finite."
        if self.value_of(TRAIN_LOSS) is None and not self.beats_a_blind_guess("val_loss"):
            return "Its last steps were not finite, and none was applied."
        return None


def _last_losses(summary: Summary) -> list[float]:
    """Returns the finite losses of the run's last steps."""
    own_steps = summary.max_steps - summary.began_after
    after_step = summary.max_steps - math.ceil(_LAST_SHARE * own_steps)
    losses = [record["loss"] for record in summary.metrics if record["step"] > after_step]
    return [loss for loss in losses if loss is not None]


def _standard_error(losses: list[float]) -> float | None:
    if len(losses) < _FEWEST_LOSSES_FOR_AN_ERROR:
        return None
    return statistics.stdev(losses) / math.sqrt(len(losses))


def _training_mix(manifest: Manifest) -> str:
    """Returns what the training loss is of. The seed decides only the order of those samples.

    Records store this text and compare it with that of later runs, so its form must stay.
    """
    identity = {key: value for key, value in manifest.data.items() if key not in ("run.seed", "files")}
    last_config = config_at(manifest.run_config, manifest.step)
    return repr((sorted(identity.items()), last_config.data.document_mask))


def _final_scores(summary: Summary, manifest: Manifest, late_evaluation: Record | None) -> dict[str, FinalScore]:
    """Returns the scores of the last step. Those of an earlier step would belong to an unfinished schedule."""
    if summary.standing.step == manifest.step:
        scores = summary.standing.scores
        digests = {name: score["data"] for name, score in manifest.scores.items()}
    elif late_evaluation:
        scores = [reading for reading in readings(late_evaluation) if reading.metric.better]
        digests = late_evaluation[MEASURED_ON]
    else:
        return {}
    return {score.name: FinalScore(score.value, digests.get(score.name, "")) for score in scores}
