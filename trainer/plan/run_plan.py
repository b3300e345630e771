"""What each step of a run does: its phase, its learning rate and its samples.

A plan follows from the config, the data and the checkpoint that a start goes on from. It does not depend on the
devices, so a run resumes on any layout.
"""

from dataclasses import dataclass

from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import Phase, phase_index, phases_of
from trainer.config.schema import Config
from trainer.data.run_data import RunData
from trainer.plan.sample_plan import SamplePlan, StepSamples
from trainer.plan.schedule import Schedule
from trainer.plan.schedule_changes import schedule_after


@dataclass(frozen=True)
class RunPlan:
    config: Config
    phases: list[Phase]
    schedule: Schedule
    _samples: SamplePlan | None

    @classmethod
    def of(cls, config: Config, point: StartPoint, data: RunData | None) -> "RunPlan":
        """Plans on from a start's checkpoint. Precompiling and `tune` have no data, and `plan` may have none."""
        samples = SamplePlan.of(data, point, config.train.max_steps) if data else None
        return cls(config, phases_of(config), schedule_after(config, point.saved), samples)

    @property
    def samples(self) -> SamplePlan:
        assert self._samples, "This plan was made without the data."
        return self._samples

    def phase_at(self, step: int) -> Phase:
        return self.phases[phase_index(self.phases, step)]

    def lr_at(self, step: int) -> float:
        return self.schedule.at(step)

    def samples_at(self, step: int) -> StepSamples:
        return self.samples.at(step)

    def changes_phase_after(self, step: int) -> bool:
        return self.phase_at(step) is not self.phase_at(step + 1)
