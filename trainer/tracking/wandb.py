"""Copies the logged steps to Weights & Biases."""

import contextlib
import itertools
import os
import queue
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.config.schema import Config
from trainer.metric_table import Record, scalars
from trainer.runs.records import RecordFile
from trainer.tracking.curves import WHOLE_CURVE_UP_TO, Curve
from trainer.util import console

_LAST_TRY_S = 30
_RETRY_S = 60
_DISCARDED_TAG = "discarded"
_UNREACHABLE = "Weights & Biases cannot be reached. Training goes on, and the trainer keeps trying."
_REFUSED = (
    "Weights & Biases gets no metrics, because this job's key is missing or refused, or a setting is wrong. "
    "Start the job with a valid WANDB_API_KEY, and it sends the whole curve."
)


class WeightsAndBiases:
    """Talks to the client from a thread of its own, because that waits for its server. The curve's id is the run id."""

    def __init__(self, config: Config, curve: Curve, earlier_metrics: RecordFile | None) -> None:
        self.config = config
        self.curve = curve
        self._earlier_metrics = earlier_metrics
        self._unsent = queue.SimpleQueue[Record | None]()
        self._exit_code = 0
        self._obstacle: str | None = None  # Why the last try to connect has failed.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="wandb", daemon=True)
        self._thread.start()

    def log(self, record: Record) -> None:
        self._unsent.put(record)

    def close(self, status: str) -> None:
        """Waits only for a server that has been answering. The next start sends whatever is left."""
        self._exit_code = 1 if status == "FAILED" else 0
        self._closed.set()
        self._unsent.put(None)
        self._thread.join(0 if self._obstacle else _LAST_TRY_S)

    def _run(self) -> None:
        try:
            run = self._connect()
            while not run:
                if self._closed.wait(_RETRY_S):
                    return
                run = self._connect()
            next_step = run.step  # The server takes no earlier step.
            if next_step == 0 and not run.offline:
                self._mark_replaced()
            until_closed = iter(self._unsent.get, None)
            for record in itertools.chain(self._earlier_records(run, next_step), until_closed):
                if record["step"] >= next_step:
                    run.log(scalars(record), step=record["step"], commit=True)
            run.finish(self._exit_code)
        except Exception as error:  # Whatever is wrong with tracking, training goes on.
            console.warn(f"Weights & Biases has failed. The next start tries again: {str(error)[:200]}")

    def _earlier_records(self, run: Any, next_step: int) -> Iterable[Record]:
        if not self._earlier_metrics:
            return []
        if run.offline:  # No server says what it has, so each start writes the curve anew.
            return self._earlier_metrics.overview(WHOLE_CURVE_UP_TO)
        return self._earlier_metrics.starting_with(lambda record: record["step"] >= next_step)

    def _connect(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb  # Takes seconds.

        try:
            run = self._open(self.curve.id, name=Path(self.config.run.dir).name, resume="allow")
        except wandb.Error as error:
            self._note_obstacle(error)
            return None
        self._obstacle = None
        run.config.update(self.config.flat(), allow_val_change=True)
        return run

    def _note_obstacle(self, error: Exception) -> None:
        """Warns once of each kind. Waiting mends an outage, but not a missing key."""
        from wandb.errors import AuthenticationError, UsageError

        obstacle = _REFUSED if isinstance(error, AuthenticationError | UsageError) else _UNREACHABLE
        if obstacle != self._obstacle:
            console.warn(f"{obstacle} The client said: {str(error)[:200]}")
        self._obstacle = obstacle

    def _mark_replaced(self) -> None:
        """Renames and tags the runs that hold discarded steps, so that nobody takes them for this run."""
        import wandb

        for curve_id in self.curve.replaces:
            with contextlib.suppress(wandb.Error):  # The server has never had that one.
                replaced = self._open(curve_id, name=f"{Path(self.config.run.dir).name} (discarded)", resume="must")
                replaced.tags = sorted({*(replaced.tags or ()), _DISCARDED_TAG})
                replaced.finish()

    def _open(self, curve_id: str, name: str, resume: Any) -> Any:
        import wandb

        entity, _, project = str(self.config.log.wandb_project).rpartition("/")
        # It would otherwise take over stdout, and upload the command line and a list of the installed packages.
        settings = wandb.Settings(console="off", silent=True, x_disable_meta=True, x_save_requirements=False)
        return wandb.init(
            entity=entity or None,
            project=project,
            dir=os.environ.get("WANDB_DIR", self.config.run.dir),
            id=curve_id,
            name=name,
            resume=resume,
            reinit="create_new",
            settings=settings,
        )
