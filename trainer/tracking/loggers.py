"""The loggers to which rank 0 sends each logged step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol, cast

from trainer.config.phases import config_at
from trainer.config.schema import Config
from trainer.metric_table import Record
from trainer.runs.folder import RunFolder
from trainer.runs.progress import Progress
from trainer.runs.records import RecordFile
from trainer.storage.folder import Folder, LocalFolder
from trainer.tracking.curves import WHOLE_CURVE_UP_TO, begin_curve
from trainer.tracking.display import step_display
from trainer.tracking.wandb import WeightsAndBiases

Logger = Callable[[Record], None]


class _Server(Protocol):
    """A tracking server, which is also told how the run has ended."""

    def log(self, record: Record) -> None: ...

    def close(self, status: str) -> None: ...


@contextlib.contextmanager
def publishing(
    config: Config, run: RunFolder, progress: Progress, last_step: int, *, opening: Callable[[str], Folder]
) -> Iterator[Logger]:
    """Opens the loggers, and gives a function that sends a record to them all. Call `run.begin` first.

    `opening` opens a folder as the run's lease guards it.
    """
    earlier_metrics = run.open_metrics()
    run_id = run.run_id()
    phase_config = config_at(config, progress.step + 1)
    tokens_per_step = phase_config.train.global_batch_size * phase_config.data.seq_len
    with contextlib.ExitStack() as stack:
        loggers: list[Logger] = [run.log]
        if config.log.tensorboard_dir:
            from trainer.tracking.tensorboard import TensorBoard

            overview = earlier_metrics.overview(WHOLE_CURVE_UP_TO) if earlier_metrics else []
            files = cast(LocalFolder, opening(config.log.tensorboard_dir))
            tensorboard = stack.enter_context(TensorBoard(files=files, run_id=run_id, earlier_metrics=overview))
            loggers.append(tensorboard.log)
        servers = _open_servers(config, run, progress.step, earlier_metrics)
        loggers += [server.log for server in servers]

        @stack.push
        def close_servers(error: object, *_: object) -> None:
            status = _final_status(has_failed=bool(error), is_complete=progress.step >= config.train.max_steps)
            with contextlib.suppress(OSError):  # A job that has lost the run leaves its status to the successor.
                for server in servers:
                    cast(LocalFolder, opening(config.run.dir)).require_writable()
                    server.close(status)

        loggers.append(stack.enter_context(step_display(progress.step, last_step, tokens_per_step)))

        def publish(record: Record) -> None:
            for log in loggers:
                log(record)

        yield publish


def _final_status(*, has_failed: bool, is_complete: bool) -> str:
    """Says how a start has ended, in MLflow's words."""
    if has_failed:
        return "FAILED"
    return "FINISHED" if is_complete else "KILLED"


def _open_servers(config: Config, run: RunFolder, step: int, earlier_metrics: RecordFile | None) -> list[_Server]:
    if not (config.log.mlflow_uri or config.log.wandb_project):
        return []
    curve = begin_curve(config, run, step)
    servers: list[_Server] = []
    if config.log.mlflow_uri:
        from trainer.tracking.mlflow import MLflow

        servers.append(MLflow(config, curve, earlier_metrics))
    if config.log.wandb_project:
        servers.append(WeightsAndBiases(config, curve, earlier_metrics))
    return servers
