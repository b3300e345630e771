"""Precompile mode's few steps. They reach every graph of a run, write nothing, and trust no value from the device."""

from trainer.backends.groups import RankGroups
from trainer.batches import Batch
from trainer.checkpoint.start_point import StartPoint
from trainer.distributed.control import RankLink
from trainer.errors import Status
from trainer.evaluation.loss_sums import LossSums
from trainer.evaluation.micro_batches import BlankRows
from trainer.job import Job
from trainer.job.workload import Workload
from trainer.loop.health import CompileWatch
from trainer.loop.train_step import WARM_UP_STEPS, TrainStep
from trainer.plan.run_plan import RunPlan
from trainer.runs.progress import Progress
from trainer.util import console
from trainer.util.stopwatch import Stopwatch

_MICRO_BATCHES = 2  # For each rank of a pipeline: a first and a later one. More would trace the same again.


def precompile_steps(job: Job, groups: RankGroups, link: RankLink) -> Status:
    """Runs the steps on zeros, for each phase with graphs of its own.

    That covers a resume and a rollback too, which load their state through the same calls.
    """
    link.begin("precompiling", slow=True)
    plan = RunPlan.of(job.config, StartPoint(), data=None)
    workloads = job.distinct_workloads()
    clock = Stopwatch()
    backend = groups.build_backend(workloads[0], clock)
    backend.load_state({}, Progress())
    train_step = TrainStep(backend, groups, clock, link.beat)
    for workload in workloads:
        console.say(f"Precompiling for {workload.describe()}")
        backend.enter(workload)
        _reach_all_graphs(train_step, workload, plan)
    if job.layout.backend == "native":  # TorchNeuron compiles in the background.
        backend.synchronize()
    CompileWatch(backend).check(0, expected=True)
    return Status.DONE


def _reach_all_graphs(train_step: TrainStep, workload: Workload, plan: RunPlan) -> None:
    """Runs steps with all that a run does between them: a read, an evaluation and a snapshot."""
    for step in range(1, WARM_UP_STEPS + 2):
        batch = _zeros(workload, _MICRO_BATCHES * workload.layout.pp)
        train_step.run_and_wait(batch, step, plan.lr_at(step))
        if step == WARM_UP_STEPS:
            evaluate_blanks(train_step, workload)
            train_step.backend.snapshot()


def evaluate_blanks(train_step: TrainStep, workload: Workload) -> None:
    """Evaluates a first and a later micro-batch of each kind that the run will: held-out samples, and tasks."""
    config = workload.config
    masked = {config.data.document_mask}
    if config.eval.tasks:
        masked.add(workload.packs_requests)
    rows = BlankRows(config.train.micro_batch_size, config.data.seq_len)
    for is_masked in sorted(masked):
        micro_batches = [rows.micro_batch(is_masked)] * 2
        train_step.evaluate([micro_batches], LossSums(1))


def _zeros(workload: Workload, micro_batches: int) -> Batch:
    config = workload.config
    return Batch.of_zeros(micro_batches, config.train.micro_batch_size, config.data.seq_len, config.data.document_mask)
