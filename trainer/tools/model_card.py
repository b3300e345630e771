"""An export's README.md: its base model, data, tokens and scores. People publish it, so it holds no path."""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from urllib.parse import urlsplit

import yaml

from trainer.checkpoint.manifest import Manifest
from trainer.config.phases import phases_of, sources_of
from trainer.data.segments import trained_on
from trainer.metric_table import SCORES, baseline_key, flat_name, score_named
from trainer.storage import hub

MODEL_CARD = "README.md"
_UNSAFE_IN_CODE = re.compile(r"[`|\s]")  # In Markdown, these would end a code span or a table's cell.


def model_card(manifest: Manifest, is_adapter: bool, averaged_steps: Sequence[int]) -> str:
    """`averaged_steps` are those of the other checkpoints whose weights are in the mean."""
    sections = [
        _metadata(manifest, is_adapter),
        "# Model card",
        _summary(manifest, is_adapter, averaged_steps),
        _data(manifest),
        "" if averaged_steps else _scores(manifest),  # Nobody has scored the mean.
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _metadata(manifest: Manifest, is_adapter: bool) -> str:
    """Returns the header that the Hugging Face hub reads."""
    metadata = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    base = manifest.base_model
    if base and hub.is_hub_id(base):
        metadata["base_model"] = base
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---"


def _summary(manifest: Manifest, is_adapter: bool, averaged_steps: Sequence[int]) -> str:
    shape = manifest.shape
    base = manifest.base_model
    if not base:
        origin = "none, since it was trained from scratch"
    elif hub.is_hub_id(base):
        origin = _code(base)
    else:
        origin = f"a local model named {_code(_last_name(base))}"

    method = "all weights"
    if shape.lora:
        method = f"LoRA of rank {shape.lora.rank}" + ("" if is_adapter else ", merged into the weights")
    has_updated_the_blocks = manifest.updates > manifest.embedding_only_updates
    has_used_muon = manifest.run_config.optim.name == "muon" and has_updated_the_blocks
    if has_used_muon:  # Whoever fine-tunes the model needs to know.
        method += ", with Muon for the blocks' matrices and AdamW for the rest"
    if manifest.embedding_only_updates:
        method += f". In {manifest.embedding_only_updates:,} of the steps, only the embedding and the head were updated"
    lines = [
        f"- Base model: {origin}",
        f"- Architecture: {shape.model_type}, with {shape.parameter_count:,} parameters and {shape.vocab_size:,} ids",
        f"- Trained: {method}",
        f"- Tokens: {manifest.tokens:,} by step {manifest.step:,}, in samples of up to {manifest.longest_seq_len:,}",
    ]
    if averaged_steps:
        steps = sorted([*averaged_steps, manifest.step])
        lines.append(f"- Weights: the mean of steps {', '.join(map(str, steps))}")
    return "\n".join(lines)


def _data(manifest: Manifest) -> str:
    history = manifest.history
    path_of = {stream.fingerprint: stream.path for segment in history for stream in segment.streams}
    tokens = collections.Counter[str]()
    for stream, samples in trained_on(history).items():
        tokens[stream.fingerprint] += samples * stream.seq_len
    names = _names_of_sources(manifest)
    rows = []
    for fingerprint, count in tokens.most_common():
        path = path_of[fingerprint]
        rows.append([_code(_last_name(names.get(path, path))), f"{count:,}"])
    note = "Tokens count each time that they were read, and with any padding."
    return _section("Data", note, ["Source", "Tokens"], rows)


def _scores(manifest: Manifest) -> str:
    # A score's name has lost the s3:// that tells a bucket from a folder.
    paths = sources_of(manifest.run_config)
    sources = {flat_name(metric.key, path): path for metric in SCORES for path in paths}
    rows = []
    for name, score in manifest.scores.items():
        metric = score_named(name)
        assert metric
        subject = "all held-out data" if name == metric.key else _code(_last_name(sources.get(name, name)))
        baseline = manifest.baselines[baseline_key(metric.key, score["data"])]
        if not baseline.get("of_base"):
            first = f"{score['start']:.4f}, at step {baseline['step']:,}"
        elif metric.key == "val_loss":
            first = "not comparable, since the tokens have changed"
        else:
            first = f"{score['start']:.4f}, by the base model"
        rows.append([metric.title, subject, first, f"{score['value']:.4f}"])
    note = "Each score stands beside the first that the run has measured on the same data."
    return _section("Scores", note, ["Metric", "On", "First", f"Step {manifest.step:,}"], rows)


def _names_of_sources(manifest: Manifest) -> dict[str, str]:
    """Returns the names that any phase gives its training sources, by path."""
    names: dict[str, str] = {}
    for phase in phases_of(manifest.run_config):
        data = phase.config.data
        names |= dict(zip(data.path, data.names, strict=False))
    return names


def _last_name(path: str) -> str:
    """Leaves out the folders above a file or a folder, and any bucket."""
    if "://" in path:
        path = urlsplit(path).path
    return PurePosixPath(path).name or "unnamed"


def _code(text: str) -> str:
    return f"`{_UNSAFE_IN_CODE.sub(' ', text)}`"


def _section(title: str, note: str, heading: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    table = map(_table_row, [heading, ["---"] * len(heading), *rows])
    return f"## {title}\n\n{note}\n\n" + "\n".join(table)


def _table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
