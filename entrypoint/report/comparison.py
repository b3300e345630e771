"""What sets runs apart: their settings, and their tokenizers."""

import contextlib
import math
from collections.abc import Sequence

from entrypoint.report.summary import Summary
from trainer.errors import InputError
from trainer.tokens.tokenizer import Tokenizer, stored_tokenizer

# These say where a run's files lie, and so differ between any two runs.
_PLACES = ("run.dir", "checkpoint.dir", "log.tensorboard_dir", "data.cache", "precompile.cache")


def different_settings(runs: Sequence[Summary]) -> list[dict[str, str]]:
    """Returns each run's values of the keys that differ. That an older release lacked a key is no difference."""
    settings = [_settings_as_text(run) for run in runs]
    keys = dict.fromkeys(key for of_run in settings for key in of_run if key not in _PLACES)
    different = [key for key in keys if len({of_run[key] for of_run in settings if key in of_run}) > 1]
    return [{key: of_run.get(key, "-") for key in different} for of_run in settings]


def _settings_as_text(run: Summary) -> dict[str, str]:
    def as_text(value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(as_text, value))}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key}: {as_text(item)}" for key, item in value.items()) + "}"
        return "null" if value is None else str(value)

    return {key: as_text(value) for key, value in run.settings.items()}


def tokenizers_differ(runs: Sequence[Summary]) -> bool:
    """Whether the runs cut text into different tokens. A loss for each token then says nothing of which is better."""
    if len(runs) == 1:
        return False
    first, *others = map(_stored_tokenizer, runs)
    if first and all(others):
        return not all(first.encodes_like(other) for other in others if other)
    # A run has no checkpoint yet, or knows no tokenizer.
    vocabularies = {run.checkpoint.manifest.model["vocab_size"] for run in runs if run.checkpoint}
    token_sizes = [size for size in map(_bytes_per_token, runs) if size]
    return len(vocabularies) > 1 or any(not math.isclose(size, token_sizes[0], rel_tol=1e-3) for size in token_sizes)


def _stored_tokenizer(run: Summary) -> Tokenizer | None:
    with contextlib.suppress(InputError):  # Release 0.1.0 stored whatever lay beside the data.
        return stored_tokenizer(run.checkpoint.folder) if run.checkpoint else None
    return None


def _bytes_per_token(run: Summary) -> float | None:
    totals = {reading.name: reading.value for reading in run.standing.scores}
    loss = totals.get("val_loss")
    bits_per_byte = totals.get("val_bits_per_byte")
    return loss / math.log(2) / bits_per_byte if loss and bits_per_byte else None
