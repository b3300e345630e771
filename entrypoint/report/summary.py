"""Reads a run's files into what a person wants to know."""

import contextlib
import functools
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from entrypoint.report.standing import Standing
from trainer.checkpoint.best import Candidate, best_first
from trainer.checkpoint.locate import find_store
from trainer.checkpoint.manifest import DamagedError
from trainer.checkpoint.rollbacks import Rollback, read_rollbacks
from trainer.checkpoint.store import Checkpoint, CheckpointStore, open_checkpoint
from trainer.config.lengths import MAX_TOKENS
from trainer.config.phases import AFTER_STEP, Phase, phases_of
from trainer.config.schema import KEYS, SECTIONS, Config
from trainer.config.stage_entries import read_stages
from trainer.config.values import read_value
from trainer.errors import InputError
from trainer.metric_table import TASKS, Record
from trainer.runs import lease
from trainer.runs.folder import CONFIG, EVENTS, METRICS, read_saved_config
from trainer.runs.records import RecordFile, parse_records
from trainer.runs.spikes import Spike, spikes_in
from trainer.storage.folder import Folder, LocalFolder, open_folder
from trainer.storage.ranges import ALONE

_ALL_POINTS_UP_TO = 50_000  # Logged steps. Parsing a million would take seconds and a gigabyte.
_CHECKPOINTS_LISTED = 20  # The newest. Each costs requests on S3, and a run may keep thousands.
_RECORDS_FOR_THE_SPEED = 50  # The newest.


@dataclass(frozen=True)
class SavedStep:
    """A checkpoint, and the losses at its step."""

    step: int
    path: str
    loss: float | None
    val_loss: float | None
    good: bool  # Whether it lies outside every spike.


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A run's progress and health."""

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
    settings: dict[str, Any] = field(default_factory=dict)  # The saved config under dotted keys, with scalars as text.
    best: Candidate | None = None  # By `checkpoint.keep_best`.

    @property
    def began_after(self) -> int:
        """The step at which a branch has left its parent, and 0 for any other run."""
        return next((event["step"] for event in self.events if event["event"] == "started"), 0)

    @property
    def max_tokens(self) -> int | None:
        """The run's budget, if its length is set in tokens."""
        return read_value(MAX_TOKENS, self.settings.get(MAX_TOKENS), KEYS[MAX_TOKENS].type)

    @functools.cached_property
    def standing(self) -> Standing:
        return Standing.of(self.metrics, self.began_after, stage_began_after=max(self.marks["stage"], default=0))

    @property
    def step(self) -> int:
        """The last step that was logged or saved."""
        logged = self.metrics[-1]["step"] if self.metrics else 0
        saved = self.checkpoint.manifest.step if self.checkpoint else 0
        return max(logged, saved)

    @property
    def restart_steps(self) -> list[int]:
        """The step of each start but the first. An automatic rollback begins again with no restart."""
        starts = []
        for previous, event in itertools.pairwise([{}, *self.events]):
            if event["event"] == "started" and not previous.get("automatic"):
                starts.append(event["step"])
        return starts[1:]

    @property
    def seconds_lost(self) -> float:
        """The time from each last save, or start, to the next start: work that was done twice, and waiting."""
        events = [event for event in self.events if event["event"] in ("started", "saved", "finished")]
        return sum(
            event["time"] - previous["time"]
            for previous, event in itertools.pairwise(events)
            if event["event"] == "started" and previous["event"] != "finished"
        )

    @property
    def training_share(self) -> float | None:
        """The share of the wall clock, since the first start, that went into the steps which stand."""
        events = list(self.events)
        if self.state == "running":
            events.append({"event": "now", "time": time.time()})
        wall_s = _wall_clock_s(events)
        timed = [record for record in self.metrics if record.get("tokens_per_s")]
        if not timed or wall_s <= 0:
            return None
        # A branch has its parent's records too, and the clock of a killed run ends at its last event.
        after_step = events[0].get("step", 0)
        last_step = events[-1].get("step", math.inf)
        return min(1.0, self._training_s(timed, after_step, last_step) / wall_s)

    @property
    def training_s(self) -> float:
        """The time that the run's own steps took, without start-up, compiling and the steps that were done twice."""
        timed = [record for record in self.metrics if record.get("tokens_per_s")]
        return self._training_s(timed, self.began_after, math.inf) if timed else 0.0

    def _training_s(self, timed: list[Record], after_step: int, last_step: float) -> float:
        """Returns the time that these steps took, by their logged speeds.

        The first two steps of a start or a phase may have compiled. So they count at the usual speed, if it is higher.
        """
        usual_speed = statistics.median(record["tokens_per_s"] for record in timed)
        beginnings = [after_step, *self.restart_steps, *self.marks["stage"]]
        may_have_compiled = {step + offset for step in beginnings for offset in (1, 2)}
        seconds = []
        for previous, record in itertools.pairwise([{"step": 0, "tokens": 0}, *timed]):
            if not after_step < record["step"] <= last_step:
                continue
            speed = record["tokens_per_s"]
            if previous["step"] + 1 in may_have_compiled:
                speed = max(speed, usual_speed)
            seconds.append((record["tokens"] - previous["tokens"]) / speed)
        return sum(seconds)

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
        """Returns the run as `status --json` prints it."""
        recent = self.metrics[-_RECORDS_FOR_THE_SPEED:]
        speeds = [record["tokens_per_s"] for record in recent if "tokens_per_s" in record]
        speed = statistics.median(speeds) if speeds else None
        tokens_left = max(0, self.max_steps - self.step) * self.tokens_per_step
        return {
            "name": self.name,
            "state": self.state,
            "step": self.step,
            "max_steps": self.max_steps,
            "tokens": self.newest("tokens"),
            "max_tokens": self.max_tokens,
            "loss": self.newest("loss"),
            "val_loss": self.newest("val_loss"),
            "val_bits_per_byte": self.newest("val_bits_per_byte"),
            "val_loss_by_source": self.newest("val_loss_by_source") or {},
            "val_bits_per_byte_by_source": self.newest("val_bits_per_byte_by_source") or {},
            "loss_by_source": self.newest("loss_by_source") or {},
            "tasks": self.newest(TASKS) or {},
            "changes": {each.name: asdict(each.change) for each in self.standing.scores if each.change},
            "better": self.standing.better,
            "worse": self.standing.worse,
            "best_step": self.best and self.best.step,
            "tokens_per_s": speed,
            "seconds_left": speed and tokens_left / speed,
            "last_good_checkpoint": next((saved.path for saved in self.saved if saved.good), None),
            "checkpoints": [asdict(saved) for saved in self.saved],
            "restarts": len(self.restart_steps),
            "seconds_lost": self.seconds_lost,
            "training_share": self.training_share,
            "peak_memory_bytes": self.newest("peak_memory_bytes"),
            "slow_ranks": [event for event in self.events if event["event"] == "slow"],
            "skipped_steps": self.skipped,
            "stages": self.marks["stage"],
            "spikes": [asdict(spike) for spike in self.spikes],
            "rollbacks": [rollback.summary() for rollback in self.rollbacks],
        }

    def newest(self, key: str) -> Any:
        return next((record[key] for record in reversed(self.metrics) if record.get(key) is not None), None)


def read_summary(url: str) -> Summary:
    """Reads a run from its folder or its checkpoint.dir, where the newest checkpoint carries the run's files."""
    folder = open_folder(url)
    store = find_store(folder)
    checkpoints = _complete(store)
    checkpoint = next(checkpoints, None)
    files = folder
    config = read_saved_config(files)
    if checkpoint and not config:
        files = checkpoint.folder
        config = read_saved_config(files)
    if not config:
        raise InputError(f"There is no run in {url}: it has no {CONFIG} of a run, and no checkpoint.")

    phases = _phases(config)
    max_steps = phases[-1].last_step
    if lease.is_held(folder) or lease.is_held(store.root):
        state = "running"
    elif checkpoint and checkpoint.manifest.step >= max_steps:
        state = "finished"
    else:
        state = "stopped"

    events = parse_records(files.read(EVENTS))
    with _open_metrics(files) as records:
        metrics = records.overview(_ALL_POINTS_UP_TO)
        with_that_word = parse_records(b"".join(records.having("skipped")))  # A source may have it as its name.
        skipped = [record["step"] for record in with_that_word if record.get("skipped")]
        newest = [checkpoint] if checkpoint else []
        saved = _list_checkpoints(itertools.chain(newest, checkpoints), records, spikes_in(events))
    last_logged_step = metrics[-1]["step"] if metrics else 0
    settings = _under_dotted_keys(config)
    return Summary(
        name=config["run"]["dir"].rpartition("/")[2],
        state=state,
        max_steps=max_steps,
        tokens_per_step=_tokens_per_step(phases, last_logged_step),
        metrics=metrics,
        events=events,
        checkpoint=checkpoint,
        skipped=skipped,
        saved=saved,
        rollbacks=read_rollbacks(store.root),
        settings=settings,
        best=_best(store, settings.get("checkpoint.keep_best")),
    )


def _under_dotted_keys(saved_config: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in saved_config.items():
        if name in SECTIONS and isinstance(value, dict):
            settings |= {f"{name}.{leaf}": of_leaf for leaf, of_leaf in value.items()}
        else:
            settings[name] = value
    return settings


def _best(store: CheckpointStore, score_name: str | None) -> Candidate | None:
    ranked = best_first(store.candidates(score_name), score_name) if score_name else []
    return ranked[0] if ranked else None


@contextlib.contextmanager
def _open_metrics(folder: Folder) -> Iterator[RecordFile]:
    """Opens a run's metrics. They are searched by seeking, so those on S3 are downloaded first."""
    size = folder.files().get(METRICS, 0)
    if size and isinstance(folder, LocalFolder):
        with folder.open(METRICS) as stream:
            yield RecordFile(stream)
        return
    with tempfile.TemporaryFile() as copy:
        if size:
            ranges = ALONE.split({METRICS: size})
            copy.writelines(block for _, block in ALONE.read(folder, ranges))
            copy.flush()
        yield RecordFile(copy)


def _complete(store: CheckpointStore) -> Iterator[Checkpoint]:
    """Yields the checkpoints whose files have the right sizes, newest first. Checksums would mean reading it all."""
    for step in store.current_steps():
        with contextlib.suppress(DamagedError):
            yield open_checkpoint(store.folder(step))


def _list_checkpoints(checkpoints: Iterator[Checkpoint], records: RecordFile, spikes: list[Spike]) -> list[SavedStep]:
    """Lists the newest checkpoints, and goes on until one is good."""
    listed: list[SavedStep] = []
    for checkpoint in checkpoints:
        manifest = checkpoint.manifest
        record = records.at(manifest.step) or {"loss": manifest.watch.get("last_loss")}
        # Release 0.1.0 noted no spikes. This is far above the loss of a blind guess.
        blown_up = (record["loss"] or 0) > 3 * math.log(manifest.model["vocab_size"])
        in_spike = blown_up or any(spike.covers(manifest.step) for spike in spikes)
        listed.append(
            SavedStep(
                step=manifest.step,
                path=checkpoint.folder.url,
                loss=record["loss"],
                val_loss=record.get("val_loss"),
                good=not in_spike,
            )
        )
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
    wanted_keys = {AFTER_STEP, *sizes}  # A later release may allow other keys in a stage.
    entries = [{key: entry[key] for key in entry if key in wanted_keys} for entry in saved_config.get("stages", ())]
    stages = read_stages("the run's stages", tuple(entries))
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


def _wall_clock_s(events: list[Record]) -> float:
    """Returns the time from the first event to the last, without any in which the run was finished."""
    timed = [event for event in events if "time" in event]
    return sum(
        event["time"] - previous["time"]
        for previous, event in itertools.pairwise(timed)
        if previous["event"] != "finished"
    )
