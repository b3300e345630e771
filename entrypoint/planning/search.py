"""What `trainer tune` tries next: the job's own settings, `plan`'s best layouts, and the fastest one's neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from entrypoint.planning import graph_size, layouts
from entrypoint.stacks import stack_of
from trainer.config.phases import phases_of
from trainer.errors import InputError
from trainer.job import Job

Settings = dict[str, Any]
# Apart from rounding, none of these changes what a run computes.
KEYS = [f"parallel.{name}" for name in ("tp", "pp", "virtual_stages", "cp", "replicas", "keep_gathered")]
KEYS += ["parallel.host_collectives"]
KEYS += [f"train.{name}" for name in ("micro_batch_size", "recompute", "compile")]
_RECOMPUTE = ["none", "selective", "full"]
_GROWTH = 4  # A trial gives a rank at most this many times the micro-batch that the fastest so far gave it.
_FINALISTS, _TIMINGS, _CLOSE = 3, 3, 1.25  # So many are timed so often, if they are this near to the fastest.


@dataclass(frozen=True)
class Trial:
    settings: Settings
    step_s: float | None = None
    peak_memory_bytes: int | None = None
    failure: str | None = None
    seconds: float = 0.0  # What the trial itself took.


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Returns the best trial of each choice of settings, from the fastest to those that failed."""
    best: dict[frozenset[Any], Trial] = {}
    for trial in sorted(trials, key=lambda trial: trial.step_s or float("inf")):
        best.setdefault(frozenset(trial.settings.items()), trial)
    return list(best.values())


def fastest(trials: Sequence[Trial]) -> Trial | None:
    return next((trial for trial in ranked(trials) if trial.step_s), None)


def _rematch(trials: Sequence[Trial]) -> Settings | None:
    """Returns the finalist to time again. They take turns, because a host's speed drifts in the course of a search."""
    times = [(trial.settings, trial.step_s) for trial in ranked(trials)[:_FINALISTS] if trial.step_s]
    finalists = [settings for settings, step_s in times if step_s <= _CLOSE * times[0][1]]
    if len(finalists) < 2:
        return None
    tried = [trial.settings for trial in trials]
    settings = min(finalists, key=tried.count)
    return settings if tried.count(settings) < _TIMINGS else None


@dataclass(frozen=True)
class Search:
    job: Job
    fixed: Sequence[str] = ()  # Keys that keep the job's value.
    layout_count: int = 4

    @property
    def own(self) -> Settings:
        return {key: value for key, value in self.job.config.flat().items() if key in KEYS}

    def job_with(self, settings: Settings) -> Job:
        """Raises an InputError for settings that the model, a stage or the devices rule out."""
        config = self.job.config.updated(settings)
        layout = self.job.layout.on_same_devices(phases_of(config)[0].config, self.job.shape)
        job = Job(config, self.job.shape, layout)
        job.check_workloads()
        return job

    def allowed(self, trials: Sequence[Trial]) -> list[Trial]:
        """Leaves out those of an earlier search that changed a key which is now fixed."""
        return [trial for trial in trials if all(trial.settings[key] == self.own[key] for key in self.fixed)]

    def next_after(self, trials: Sequence[Trial]) -> Settings | None:
        """It depends only on the trials so far, so a search goes on where a stop has left it."""
        tried = [trial.settings for trial in trials]
        untried = (settings for settings in self._candidates(trials) if settings not in tried)
        new = (settings for settings in untried if settings == self.own or self._is_worth_trying(settings))
        return next(new, None) or _rematch(trials)

    def _candidates(self, trials: Sequence[Trial]) -> Iterator[Settings]:
        yield self.own
        yield from self._layouts_for(self.own)
        if best := fastest(trials):
            yield from self._neighbours(best.settings)
            yield from self._layouts_for(best.settings)  # At another micro-batch size, another may be the fastest.
            # A layout that sends in every micro-batch may win only with a large one, which the fastest had no use for.
            yield from self._layouts_for(best.settings, grown=True)
        else:  # Nothing has run yet, perhaps for want of memory.
            leanest = {"train.recompute": "full", "train.micro_batch_size": 1, "parallel.keep_gathered": False}
            yield from (trial.settings | leanest for trial in trials)

    def _layouts_for(self, settings: Settings, grown: bool = False) -> list[Settings]:
        """Returns `plan`'s best layouts, each as near to these settings as it allows, and sending as little as fits.

        With `grown`, each has the largest micro-batch that may be tried.
        """
        found = []
        for each in layouts.fitting_layouts(self.job.workload_at(1)):
            axes = {f"parallel.{axis}": getattr(each, axis) for axis in ("tp", "pp", "virtual_stages", "cp")}
            start = (
                settings
                | axes
                | {"train.recompute": each.recompute, "parallel.replicas": self.own["parallel.replicas"]}
            )
            # Where the key does nothing it stays, so that no trial is made twice.
            matters = each.tp > 1 if self.job.layout.backend == "neuron" else each.pp == 1 and each.dp * each.cp > 1
            largest = settings["train.micro_batch_size"]
            if grown:  # tp and cp split a micro-batch over their ranks.
                split = settings["parallel.tp"] * settings["parallel.cp"]
                largest = max(1, _GROWTH * largest * each.tp * each.cp // split)
            variants = (
                start
                | {"train.micro_batch_size": size, "parallel.keep_gathered": keeps}
                | {k: self.own[k] for k in self.fixed}
                for size in range(largest, 0, -1)
                for keeps in ([True, False] if matters else [self.own["parallel.keep_gathered"]])
            )
            if (first := next(filter(self._is_worth_trying, variants), None)) and first not in found:
                found.append(first)
        return found[: self.layout_count]

    def _neighbours(self, settings: Settings) -> Iterator[Settings]:
        """Changes one key at a time, from the likeliest gain to the slowest trial."""
        job = self.job_with(settings).workload_at(1)
        layout, size = job.layout, settings["train.micro_batch_size"]
        share = job.config.train.global_batch_size // layout.dp
        sizes = [each for each in range(1, min(share, _GROWTH * size) + 1) if share % each == 0]
        native = layout.backend == "native"
        on_torch_neuron = native and layout.device == "neuron"
        gathers = layout.shards > 1
        keeps_anyway = (layout.pp > 1 or not gathers or layout.accumulation == 1) if native else layout.tp == 1
        choices: dict[str, Sequence[Any]] = {
            "train.recompute": _RECOMPUTE[: _RECOMPUTE.index(settings["train.recompute"])],
            "train.micro_batch_size": [
                *(each for each in sizes[::-1] if each > size),
                *[s for s in sizes if s < size][-1:],
            ],
            "parallel.keep_gathered": [] if keeps_anyway else [False, True],
            "parallel.replicas": [layout.dp, layout.nodes // layout.pp or 1, 1] * native,
            "parallel.virtual_stages": [1, 2] * (layout.pp > 1),
            "train.compile": [False, True] * native,
            "parallel.host_collectives": [False, True] if on_torch_neuron and gathers else [],
        }
        yield from (settings | {key: value} for key, values in choices.items() for value in values)

    def _is_worth_trying(self, settings: Settings) -> bool:
        if any(settings[key] != self.own[key] for key in self.fixed):
            return False
        try:
            job = self.job_with(settings)
        except InputError:
            return False
        is_documented = stack_of(job.layout).is_documented_layout(job.layout)
        runs = is_documented and graph_size.should_compile(graph_size.largest_workload(job))
        return runs and layouts.fits(layouts.fullest_workload(job)) is not False
