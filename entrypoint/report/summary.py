"""Reads a run's files into what a person wants to know."""

import contextlib
import functools
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from trainer.checkpoint.locate import find_store
from trainer.checkpoint.manifest import DamagedError
from trainer.checkpoint.rollbacks import Rollback, read_rollbacks
from trainer.checkpoint.store import Checkpoint, CheckpointStore, open_checkpoint
from trainer.config.phases import Phase, phases_of
from trainer.config.schema import Config
from trainer.config.stage_entries import read_stages
from trainer.errors import InputError
from trainer.runs import lease
from trainer.runs.folder import CONFIG, EVENTS, METRICS, read_saved_config
from trainer.runs.records import RecordFile, parse_records
from trainer.runs.spikes import Spike, spikes_in
from trainer.storage.folder import Folder, LocalFolder, open_folder
from trainer.storage.ranges import ALONE

Record = dict[str, Any]
_ALL_POINTS_UP_TO = 50_000  # Logged steps. Parsing a million would take seconds and a gigabyte.
_CHECKPOINTS_LISTED = 20  # The newest. Each costs requests on S3, and a run may keep thousands.


@dataclass(frozen=True)
class SavedStep:
    step: int
    path: str
    loss: float | None
    val_loss: float | None
    good: bool  # Whether it lies outside every spike.

    def describe(self) -> str:
        losses = {"loss": self.loss, "validation": self.val_loss}
        parts = [f"{name} {value:.4f}" for name, value in losses.items() if value is not None]
        return ", ".join([*parts, *["in a spike"] * (not self.good)]) or "no loss was logged"


@dataclass(frozen=True, kw_only=True)
class Summary:
    name: str
    state: str
    max_steps: int
    tokens_per_step: int  # The mean, over the steps that are left.
    metrics: list[Record]
    events: list[Record]
    checkpoint: Checkpoint | None  # The newest.
    skipped: list[int]  # All skipped steps. `metrics` may be only a sample.
    saved: list[SavedStep]  # Newest first.
    rollbacks: list[Rollback]

    @property
    def step(self) -> int:
        return max(
            self.metrics[-1]["step"] if self.metrics else 0, self.checkpoint.manifest.step if self.checkpoint else 0
        )

    @property
    def restart_steps(self) -> list[int]:
        pairs = itertools.pairwise([{}, *self.events])  # An automatic rollback begins again with no restart.
        return [now["step"] for before, now in pairs if now["event"] == "started" and not before.get("automatic")][1:]

    @property
    def seconds_lost(self) -> float:
        """The time from each last save, or start, to the next start: work that was done twice, and waiting."""
        marks = [event for event in self.events if event["event"] in ("started", "saved", "finished")]
        pairs = itertools.pairwise(marks)
        return sum(b["time"] - a["time"] for a, b in pairs if b["event"] == "started" and a["event"] != "finished")

    @property
    def training_share(self) -> float | None:
        """The share of the wall clock, since the first start, that went into the steps which stand."""
        timed = [record for record in self.metrics if record.get("tokens_per_s")]
        events = [*self.events, *[{"event": "now", "time": time.time()}] * (self.state == "running")]
        pairs = itertools.pairwise(event for event in events if "time" in event)
        wall_s = sum(b["time"] - a["time"] for a, b in pairs if a["event"] != "finished")
        if not (timed and wall_s > 0):
            return None
        # A start's first steps may have compiled, so they count at the usual speed, if that is higher.
        usual = statistics.median(record["tokens_per_s"] for record in timed)
        firsts = {
            step + offset
            for step in (events[0].get("step", 0), *self.restart_steps, *self.marks["stage"])
            for offset in (1, 2)
        }
        # A branch has its parent's records too, and the clock of a killed run ends at its last event.
        first, last = events[0].get("step", 0), events[-1].get("step", math.inf)
        seconds = sum(
            (now["tokens"] - before["tokens"]) / max(now["tokens_per_s"], usual * (before["step"] + 1 in firsts))
            for before, now in itertools.pairwise([{"step": 0, "tokens": 0}, *timed])
            if first < now["step"] <= last
        )
        return min(1.0, seconds / wall_s)

    @functools.cached_property
    def spikes(self) -> list[Spike]:
        return spikes_in(self.events)

    def is_in_spike(self, step: int) -> bool:
        return any(spike.covers(step) for spike in self.spikes)

    @functools.cached_property
    def marks(self) -> dict[str, list[int]]:
        """The steps at which something has happened, by its kind."""
        return {
            "restart": self.restart_steps,
            "stage": sorted({event["step"] for event in self.events if event["event"] == "stage"}),
            "spike": [spike.step for spike in self.spikes],
            "rollback": [rollback.to_step for rollback in self.rollbacks],
        }

    def to_json(self) -> dict[str, Any]:
        rates = [record["tokens_per_s"] for record in self.metrics[-50:] if "tokens_per_s" in record]
        rate, steps_left = statistics.median(rates) if rates else None, max(0, self.max_steps - self.step)
        newest = {key: self._newest(key) for key in ("tokens", "loss", "val_loss", "val_bits_per_byte")}
        by_source = {key: self._newest(key) or {} for key in ("val_loss_by_source", "val_bits_per_byte_by_source")}
        good = next((saved.path for saved in self.saved if saved.good), None)
        return {
            **{"name": self.name, "state": self.state, "step": self.step, "max_steps": self.max_steps},
            **newest | by_source,
            "tokens_per_s": rate,
            "seconds_left": rate and steps_left * self.tokens_per_step / rate,
            "last_good_checkpoint": good,
            "checkpoints": [asdict(saved) for saved in self.saved],
            "restarts": len(self.restart_steps),
            "seconds_lost": self.seconds_lost,
            "training_share": self.training_share,
            "peak_memory_bytes": self._newest("peak_memory_bytes"),
            "slow_ranks": [event for event in self.events if event["event"] == "slow"],
            "skipped_steps": self.skipped,
            "stages": self.marks["stage"],
            "spikes": [asdict(spike) for spike in self.spikes],
            "rollbacks": [rollback.summary() for rollback in self.rollbacks],
        }

    def facts(self) -> dict[str, str]:
        found = self.to_json()
        facts = {"State": self.state, "Step": f"{self.step:,} of {self.max_steps:,}"}
        for label, key, form in [("Tokens", "tokens", ","), ("Loss", "loss", ".4f")]:
            if found[key] is not None:
                facts[label] = format(found[key], form)
        if found["val_loss"] is not None:
            facts["Validation loss"] = f"{found['val_loss']:.4f}"
        if found["val_bits_per_byte"] is not None:
            facts["Bits per byte"] = f"{found['val_bits_per_byte']:.4f}"
        for source, loss in found["val_loss_by_source"].items():
            bits = found["val_bits_per_byte_by_source"].get(source)
            facts[f"Loss on {source}"] = (
                f"{math.nan if loss is None else loss:.4f}" + f", {bits or 0:.4f} bits per byte" * bool(bits)
            )
        if found["tokens_per_s"]:
            facts["Speed"] = f"{found['tokens_per_s']:,.0f} tokens/s"
        if found["seconds_left"]:
            facts["Time left"] = f"about {_duration(found['seconds_left'])}"
        if found["training_share"] is not None:
            facts["Training"] = f"{found['training_share']:.0%} of the wall clock"
        if found["peak_memory_bytes"]:
            facts["Peak memory"] = f"{found['peak_memory_bytes'] / 2**30:.2f} GiB"
        for slow in found["slow_ranks"][-1:]:
            ranks = ", ".join(map(str, slow["ranks"]))
            facts["Slow ranks"] = f"{ranks} on node {slow['node']} ({slow['host']}), at step {slow['step']}"
        skipped = found["skipped_steps"]
        facts |= {
            "Last good checkpoint": found["last_good_checkpoint"] or "none",
            "Restarts": str(found["restarts"]),
            "Time lost": _duration(self.seconds_lost),
            "Skipped steps": f"{len(skipped)}, the last at step {skipped[-1]}" if skipped else "0",
        }
        return facts | self._history() | {f"Checkpoint {saved.step}": saved.describe() for saved in self.saved}

    def _history(self) -> dict[str, str]:
        facts = {}
        if stages := self.marks["stage"]:
            facts["Stage"] = f"began after step {stages[-1]}"
        if self.spikes:
            facts["Spikes"] = f"{len(self.spikes)}, the last at step {self.spikes[-1].step}: {self.spikes[-1].outcome}"
        if self.rollbacks:
            last = self.rollbacks[-1]
            facts["Rollbacks"] = f"{len(self.rollbacks)}, the last from step {last.from_step} to {last.to_step}"
        return facts

    def _newest(self, key: str) -> Any:
        return next((record[key] for record in reversed(self.metrics) if record.get(key) is not None), None)


def side_by_side(summaries: Sequence[Summary]) -> list[list[str]]:
    """Returns a row for each fact: its label, and each run's value."""
    columns = [summary.facts() for summary in summaries]
    if len(summaries) > 1:
        columns = [{"Run": summary.name} | facts for summary, facts in zip(summaries, columns, strict=True)]
    labels = sorted(dict.fromkeys(itertools.chain(*columns)), key=lambda label: label.startswith("Checkpoint "))
    return [[label, *(facts.get(label, "-") for facts in columns)] for label in labels]


def read_summary(url: str) -> Summary:
    """Reads a run from its folder or its checkpoint.dir, where the newest checkpoint carries the run's files."""
    folder = open_folder(url)
    store = find_store(folder)
    checkpoints = _complete(store)
    checkpoint = next(checkpoints, None)
    files, config = folder, read_saved_config(folder)
    if checkpoint and not config:
        files, config = checkpoint.folder, read_saved_config(checkpoint.folder)
    if not config:
        raise InputError(f"There is no run in {url}: it has no {CONFIG} of a run, and no checkpoint.")
    max_steps, events = int(config["train"]["max_steps"]), parse_records(files.read(EVENTS))
    if any(map(lease.is_held, (folder, store.root))):
        state = "running"
    else:
        state = "finished" if checkpoint and checkpoint.manifest.step >= max_steps else "stopped"
    with _open_metrics(files) as records:
        metrics = records.overview(_ALL_POINTS_UP_TO)
        skipped = [record["step"] for record in parse_records(b"".join(records.having("skipped")))]
        saved = _list_checkpoints(itertools.chain(filter(None, [checkpoint]), checkpoints), records, spikes_in(events))
    last_logged_step = metrics[-1]["step"] if metrics else 0
    return Summary(
        name=config["run"]["dir"].rpartition("/")[2],
        state=state,
        max_steps=max_steps,
        tokens_per_step=_tokens_per_step(_phases(config), last_logged_step),
        metrics=metrics,
        events=events,
        checkpoint=checkpoint,
        skipped=skipped,
        saved=saved,
        rollbacks=read_rollbacks(store.root),
    )


@contextlib.contextmanager
def _open_metrics(folder: Folder) -> Iterator[RecordFile]:
    size = folder.files().get(METRICS, 0)
    is_local = isinstance(folder, LocalFolder) and size
    with folder.open(METRICS) if is_local else tempfile.TemporaryFile() as stream:
        if size and not is_local:
            stream.writelines(block for _, block in ALONE.read(folder, ALONE.split({METRICS: size})))
            stream.flush()
        yield RecordFile(stream)


def _complete(store: CheckpointStore) -> Iterator[Checkpoint]:
    """Yields the checkpoints whose files have the right sizes, newest first. Checksums would mean reading it all."""
    for step in store.current_steps():
        with contextlib.suppress(DamagedError):
            yield open_checkpoint(store.folder(step))


def _list_checkpoints(checkpoints: Iterator[Checkpoint], records: RecordFile, spikes: list[Spike]) -> list[SavedStep]:
    """Lists the newest, and goes on until one is good."""
    listed: list[SavedStep] = []
    for checkpoint in checkpoints:
        manifest = checkpoint.manifest
        record = records.at(manifest.step) or {"loss": manifest.watch.get("last_loss")}
        # Release 0.1.0 noted no spikes. This is far above the loss of a blind guess.
        blown_up = (record["loss"] or 0) > 3 * math.log(manifest.model["vocab_size"])
        good = not (blown_up or any(spike.covers(manifest.step) for spike in spikes))
        listed.append(SavedStep(manifest.step, checkpoint.folder.url, record["loss"], record.get("val_loss"), good))
        if len(listed) >= _CHECKPOINTS_LISTED and any(saved.good for saved in listed):
            break
    return listed


def _phases(saved_config: dict[str, Any]) -> list[Phase]:
    """Returns a run's phases from its saved config's text. They have only the keys that size the run and its steps."""
    sizes = {
        "train.max_steps": int(saved_config["train"]["max_steps"]),
        "train.global_batch_size": int(saved_config["train"]["global_batch_size"]),
        "data.seq_len": int(saved_config["data"]["seq_len"]),
    }
    stages = read_stages("the run's stages", tuple(saved_config.get("stages", ())))
    return phases_of(Config.from_flat(sizes | {"stages": stages}))


def _tokens_per_step(phases: list[Phase], after_step: int) -> int:
    """Returns the mean over the steps that are left, or 0 if there are none."""
    last_step = phases[-1].last_step
    if after_step >= last_step:
        return 0
    tokens = 0
    for phase in phases:
        steps = phase.steps_between(after_step, last_step)
        tokens += len(steps) * phase.config.train.global_batch_size * phase.config.data.seq_len
    return tokens // (last_step - after_step)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
