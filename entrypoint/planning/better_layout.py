"""Looks for a layout in which the same devices finish the same run much sooner."""

from dataclasses import dataclass, replace
from typing import Any

from entrypoint.planning import layouts
from entrypoint.planning.compiling import compile_seconds
from entrypoint.planning.timeline import Timeline
from trainer.errors import InputError

# A smaller gain may be the estimate's own error.
_LEAST_SHARE_SAVED = 0.1
_LAYOUTS_COMPARED = 4  # The fastest few, for each of two phases.


@dataclass(frozen=True)
class BetterLayout:
    settings: dict[str, Any]  # Only those that differ. Apart from rounding, none changes what the run computes.
    timeline: Timeline


def better_layout(timeline: Timeline) -> BetterLayout | None:
    """Returns the fastest layout that should fit and compile in every phase, if it saves much of the time."""
    job = timeline.job
    own_mfu = replace(timeline, mfu=None).assumed_mfu()
    if not own_mfu or not layouts.fits(layouts.fullest_workload(job)):
        return None

    found = []
    for settings in _settings_to_compare(timeline):
        try:
            other_job = layouts.with_settings(job, settings)
        except InputError:
            continue
        if not layouts.should_run(other_job):
            continue
        other = replace(timeline, job=other_job, compile_s=compile_seconds(other_job), mfu=None)
        if timeline.mfu:  # That is the speed of the job's own layout. Another layout keeps its ratio to it.
            speedup = (other.assumed_mfu() or own_mfu) / own_mfu
            other = replace(other, mfu=min(1.0, timeline.mfu * speedup))
        found.append(BetterLayout(settings, other))

    best = min(found, key=lambda better: better.timeline.duration().total_s, default=None)
    longest_allowed_s = (1 - _LEAST_SHARE_SAVED) * timeline.duration().total_s
    return best if best and best.timeline.duration().total_s <= longest_allowed_s else None


def _settings_to_compare(timeline: Timeline) -> list[dict[str, Any]]:
    """Takes the best layouts of the first phase and of the fullest. A stage may set a recompute of its own."""
    job = timeline.job
    own = job.config.flat()
    first = job.workloads()[0]
    fullest = layouts.fullest_workload(job)
    found: list[dict[str, Any]] = []
    for workload in [first] if first == fullest else [first, fullest]:
        candidates = layouts.fitting_layouts(workload)
        usable = [each for each in candidates if each.should_compile and not each.attends_on_one_core]
        for candidate in sorted(usable, key=lambda each: each.step_s)[:_LAYOUTS_COMPARED]:
            changes = {key: value for key, value in candidate.settings().items() if value != own[key]}
            if changes and changes not in found:
                found.append(changes)
    return found
