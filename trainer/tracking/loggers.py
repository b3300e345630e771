"""Everywhere that rank 0 sends a logged step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

from trainer.config.phases import config_at
from trainer.config.schema import Config
from trainer.runs.folder import RunFolder
from trainer.runs.progress import Progress
from trainer.runs.records import RecordFile
from trainer.storage.folder import Folder, LocalFolder
from trainer.tracking.curves import WHOLE_CURVE_UP_TO, begin_curve
from trainer.tracking.display import Record, step_display
from trainer.tracking.wandb import WeightsAndBiases


@contextlib.contextmanager
def publishing(
    config: Config, run: RunFolder, progress: Progress, last_step: int, *, opening: Callable[[str], Folder]
) -> Iterator[Callable[[Record], None]]:
    """Opens the outlets, and gives a function that sends a record to them all. Call `run.begin` first."""
    history, run_id = run.open_metrics(), run.run_id()
    now = config_at(config, progress.step + 1)
    tokens_per_step = now.train.global_batch_size * now.data.seq_len
    with contextlib.ExitStack() as stack:
        outlets: list[Callable[[Record], None]] = [run.log]
        if config.log.tensorboard_dir:
            from trainer.tracking.tensorboard import TensorBoard

            overview = history.overview(WHOLE_CURVE_UP_TO) if history else []
            files = cast(LocalFolder, opening(config.log.tensorboard_dir))
            outlets.append(stack.enter_context(TensorBoard(files=files, run_id=run_id, history=overview)).log)
        servers = _open_servers(config, run, progress.step, history)
        outlets += [server.log for server in servers]

        @stack.push
        def close(error: object, *_: object) -> None:
            status = "FAILED" if error else "FINISHED" if progress.step >= config.train.max_steps else "KILLED"
            with contextlib.suppress(OSError):  # A job that has lost the run leaves its status to the successor.
                for server in servers:
                    cast(LocalFolder, opening(config.run.dir)).require_writable()
                    server.close(status)

        outlets.append(stack.enter_context(step_display(progress.step, last_step, tokens_per_step)))

        def publish(record: Record) -> None:
            for outlet in outlets:
                outlet(record)

        yield publish


def _open_servers(config: Config, run: RunFolder, step: int, history: RecordFile | None) -> list[Any]:
    if not (config.log.mlflow_uri or config.log.wandb_project):
        return []
    curve = begin_curve(config, run, step)
    servers: list[Any] = []
    if config.log.mlflow_uri:
        from trainer.tracking.mlflow import MLflow

        servers.append(MLflow(config, curve, history))
    if config.log.wandb_project:
        servers.append(WeightsAndBiases(config, curve, history))
    return servers
