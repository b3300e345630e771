"""What a start tells the user before its first step: what was chosen, and what the run will read."""

from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.upgrade import warn_of_ignored_masks
from trainer.config.schema import Config
from trainer.config.validate import length_warnings
from trainer.data.run_data import RunData
from trainer.plan.run_plan import RunPlan
from trainer.plan.schedule_changes import schedule_warnings
from trainer.plan.settle import Settled
from trainer.util import console

_FEW_STEPS = 10
_HARDLY_ANY_STEPS = 4


def announce(plan: RunPlan, settled: Settled, given: Config) -> None:
    """Prints what the run will do. `given` is the config before its `auto` keys were decided."""
    config = plan.config
    data = settled.data
    point = settled.point
    _describe_examples(data, point)
    _describe_choices(settled, given)
    if point.is_branch:
        _describe_branch(plan, point)
    has_rolled_back = point.pending_rollbacks or (point.saved and point.saved.rollbacks)
    remark = " That includes what a rollback has passed over." if has_rolled_back else ""
    for name, (tokens, passes) in plan.samples.usage().items():
        console.say(f"The run takes {tokens:,} tokens from {name}: {passes:.2f} passes.{remark}")
        if passes > 1 and not config.train.epochs:
            console.warn(f"The data in {name} repeats.")
    found = (samples.boundaries for corpus in data.corpora for samples in corpus.training)
    for rule in dict.fromkeys(boundaries.describe() for boundaries in found if boundaries):
        console.say(rule)
    if point.pending_rollbacks:
        rollback = point.pending_rollbacks[-1]
        console.say(f"After a rollback, the run goes on past the data of {rollback.skip_steps} steps.")
    for warning in schedule_warnings(config, point):
        console.warn(warning)


def advise_on_few_steps(settled: Settled) -> None:
    """Small data fills few batches, and a model learns little from few updates."""
    config = settled.config
    steps = config.train.max_steps
    if settled.point.saved or steps >= _FEW_STEPS:
        return
    batch = f"{config.train.global_batch_size} x {config.data.seq_len} tokens"
    tell = console.warn if steps < _HARDLY_ANY_STEPS else console.note
    if config.train.max_tokens:
        tell(f"train.max_tokens is only {config.train.max_tokens:,}, for batches of {batch}. A billion is written 1B.")
        return
    tell(
        f"The run ends at step {steps}, because the data is small for batches of {batch}. To learn more from it, "
        "start in a new run.dir with a smaller data.seq_len or train.global_batch_size."
    )


def _describe_examples(data: RunData, point: StartPoint) -> None:
    for line in dict.fromkeys(line for corpus in data.corpora for line in corpus.describe_examples()):
        console.say(line)
    for warning in dict.fromkeys(warning for corpus in data.corpora for warning in corpus.example_warnings()):
        console.warn(warning)
    if point.saved and point.is_resume:
        warn_of_ignored_masks(point.saved, data.corpora[0])


def _describe_choices(settled: Settled, given: Config) -> None:
    train = settled.config.train
    choices = settled.describe_choices(given)
    if choices:
        console.say(choices)
    if train.epochs:
        console.say(f"train.epochs={train.epochs:g} ends the run at step {train.max_steps:,}.")
    if train.max_tokens:
        console.say(f"train.max_tokens={train.max_tokens:,} ends the run at step {train.max_steps:,}.")
    if given.knows_its_length:
        return
    advise_on_few_steps(settled)
    for warning in length_warnings(settled.config, settled.point.step):
        console.warn(warning)


def _describe_branch(plan: RunPlan, point: StartPoint) -> None:
    """Says where each source goes on. At a length that the run has not read it at, it begins anew."""
    corpus, first, _ = plan.samples_at(point.step + 1)
    for samples, drawn in zip(corpus.training, first.drawn_by(point.step), strict=True):
        where = f"goes on after {drawn * first.seq_len:,} tokens" if drawn else "is read from its start"
        console.say(f"{samples.name} {where}.")

    assert point.saved
    fraction_has_changed = point.saved.run_config.data.val_fraction != corpus.config.data.val_fraction
    kept = [samples.name for samples in corpus.training if samples.source.fingerprint in point.cuts]
    if fraction_has_changed and kept:
        console.say(f"The new data.val_fraction does not move the part that is held out of {', '.join(kept)}.")
