"""What `trainer tune` tries next: the job's own settings, `plan`'s best layouts, and the fastest one's neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from entrypoint.planning import layouts
from trainer.errors import InputError
from trainer.job import Job
from trainer.job.workload import Workload

Settings = dict[str, Any]
# Apart from rounding, none of these changes what a run computes.
KEYS = [
    "parallel.tp",
    "parallel.pp",
    "parallel.virtual_stages",
    "parallel.cp",
    "parallel.replicas",
    "parallel.keep_gathered",
    "parallel.host_collectives",
    "train.micro_batch_size",
    "train.recompute",
    "train.compile",
]
_RECOMPUTE = ["none", "selective", "full"]
_GROWTH = 4  # A trial gives a rank at most this many times the micro-batch that the fastest so far gave it.
_FINALISTS = 3  # The fastest few are timed again.
_FINALIST_MARGIN = 1.25  # A finalist's step takes at most this many times the fastest one's.
_TIMINGS = 3  # For each finalist.
_LEANEST = {"train.recompute": "full", "train.micro_batch_size": 1, "parallel.keep_gathered": False}


@dataclass(frozen=True)
class Trial:
    """One timing of a choice of settings. It has either a step time or a failure."""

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
    leaders = ranked(trials)[:_FINALISTS]
    if not (leaders and leaders[0].step_s):
        return None
    slowest_allowed_s = _FINALIST_MARGIN * leaders[0].step_s
    finalists = [trial.settings for trial in leaders if trial.step_s and trial.step_s <= slowest_allowed_s]
    if len(finalists) < 2:
        return None
    tried = [trial.settings for trial in trials]
    settings = min(finalists, key=tried.count)
    return settings if tried.count(settings) < _TIMINGS else None


@dataclass(frozen=True)
class Search:
    """Chooses a job's trials, one at a time."""

    job: Job
    fixed: Sequence[str] = ()  # Keys that keep the job's value.
    layout_count: int = 4

    @property
    def own(self) -> Settings:
        """The settings that the job was given."""
        return {key: value for key, value in self.job.config.flat().items() if key in KEYS}

    def job_with(self, settings: Settings) -> Job:
        """Returns the job with these settings. It raises an InputError if the model, a phase or the devices forbid."""
        return layouts.with_settings(self.job, settings)

    def allowed(self, trials: Sequence[Trial]) -> list[Trial]:
        """Leaves out the trials of an earlier search that changed a key which is now fixed."""
        return [trial for trial in trials if all(trial.settings[key] == self.own[key] for key in self.fixed)]

    def next_after(self, trials: Sequence[Trial]) -> Settings | None:
        """Returns the settings to time next, or None at the search's end.

        That depends only on the trials so far, so a search goes on where a stop has left it.
        """
        tried = [trial.settings for trial in trials]
        for settings in self._candidates(trials):
            if settings in tried:
                continue
            if settings == self.own or self._is_worth_trying(settings):
                return settings
        return _rematch(trials)

    def _candidates(self, trials: Sequence[Trial]) -> Iterator[Settings]:
        yield self.own
        yield from self._layouts_for(self.own)
        best = fastest(trials)
        if not best:  # Nothing has run yet, perhaps for want of memory.
            yield from (trial.settings | _LEANEST for trial in trials)
            return
        yield from self._neighbours(best.settings)
        yield from self._layouts_for(best.settings)  # At another micro-batch size, another may be the fastest.
        # A layout that sends in every micro-batch may win only with a large one, which the fastest had no use for.
        yield from self._layouts_for(best.settings, grown=True)

    def _layouts_for(self, settings: Settings, grown: bool = False) -> list[Settings]:
        """Returns `plan`'s best layouts, each as near to these settings as it allows, and sending as little as fits.

        With `grown`, each has the largest micro-batch that may be tried.
        """
        found = []
        # `plan` puts layouts that pad heads last. One of those may still be the fastest.
        for candidate in sorted(layouts.fitting_layouts(self.job.workload_at(1)), key=lambda each: each.step_s):
            largest_size = settings["train.micro_batch_size"]
            if grown:  # tp and cp split a micro-batch over their ranks.
                ranks_before = settings["parallel.tp"] * settings["parallel.cp"]
                largest_size = max(1, _GROWTH * largest_size * candidate.tp * candidate.cp // ranks_before)
            nearest = self._nearest_in_layout(candidate, settings, largest_size)
            if nearest and nearest not in found:
                found.append(nearest)
        return found[: self.layout_count]

    def _nearest_in_layout(
        self, candidate: layouts.Candidate, settings: Settings, largest_size: int
    ) -> Settings | None:
        """Moves settings into a layout, with the largest micro-batch up to this size that is worth trying."""
        own = self.own
        in_layout = settings | candidate.settings() | {"parallel.replicas": own["parallel.replicas"]}
        fixed = {key: own[key] for key in self.fixed}
        if self.job.layout.backend == "neuron":
            keeping_matters = candidate.tp > 1
        else:
            keeping_matters = candidate.pp == 1 and candidate.dp * candidate.cp > 1
        # Where the key does nothing it stays, so that no trial is made twice.
        keeping_choices = [True, False] if keeping_matters else [own["parallel.keep_gathered"]]

        for size in range(largest_size, 0, -1):
            for keeps in keeping_choices:
                variant = in_layout | {"train.micro_batch_size": size, "parallel.keep_gathered": keeps} | fixed
                if self._is_worth_trying(variant):
                    return variant
        return None

    def _neighbours(self, settings: Settings) -> Iterator[Settings]:
        """Changes one key at a time."""
        workload = self.job_with(settings).workload_at(1)
        for key, values in _choices(workload).items():
            for value in values:
                yield settings | {key: value}

    def _is_worth_trying(self, settings: Settings) -> bool:
        if any(settings[key] != self.own[key] for key in self.fixed):
            return False
        try:
            job = self.job_with(settings)
        except InputError:
            return False
        return layouts.should_run(job)


def _choices(workload: Workload) -> dict[str, Sequence[Any]]:
    """Returns the values to try for each key that has an effect, from the likeliest gain to the slowest trial."""
    layout = workload.layout
    is_native = layout.backend == "native"
    fsdp_gathers_again = layout.pp == 1 and layout.shards > 1 and layout.accumulation > 1
    keeping_matters = fsdp_gathers_again if is_native else layout.tp > 1

    choices: dict[str, Sequence[Any]] = {
        "train.recompute": _RECOMPUTE[: _RECOMPUTE.index(workload.config.train.recompute)],
        "train.micro_batch_size": _other_micro_batch_sizes(workload),
    }
    if keeping_matters:
        choices["parallel.keep_gathered"] = [False, True]
    if is_native:
        one_for_each_node = max(1, layout.nodes // layout.pp)
        choices["parallel.replicas"] = [layout.dp, one_for_each_node, 1]
    if layout.pp > 1:
        choices["parallel.virtual_stages"] = [1, 2]
    if is_native:
        choices["train.compile"] = [False, True]
    if is_native and layout.device == "neuron" and layout.shards > 1:
        choices["parallel.host_collectives"] = [False, True]
    return choices


def _other_micro_batch_sizes(workload: Workload) -> list[int]:
    """Returns the larger sizes that may be tried, from the largest, and then the next smaller one."""
    present = workload.config.train.micro_batch_size
    samples_per_rank = workload.config.train.global_batch_size // workload.layout.dp
    largest = min(samples_per_rank, _GROWTH * present)
    sizes = [size for size in range(largest, 0, -1) if samples_per_rank % size == 0]
    larger = [size for size in sizes if size > present]
    smaller = [size for size in sizes if size < present]
    return larger + smaller[:1]
