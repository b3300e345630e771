"""Copies the logged steps to an MLflow server."""

import collections
import contextlib
import logging
import re
import threading
import time
from pathlib import Path
from typing import Any

from trainer.config.schema import Config
from trainer.metric_table import scalars
from trainer.runs.records import RecordFile
from trainer.tracking.curves import Curve
from trainer.util import console
from trainer.util.batched import batched

_RUN_TAG = "trainer.run_id"
_CURVE_TAG = "trainer.curve"  # A run without it holds the first curve.
_DESCRIPTION_TAG = "mlflow.note.content"
_STEPS_IN_A_REQUEST = 50
_LONGEST_PARAMETER = 6000  # In characters. The server refuses a longer value.
_SEND_EVERY_S = 2
_LAST_TRY_S = 30
_UNREACHABLE = "MLflow cannot be reached. Training goes on, and the trainer keeps trying."
_REFUSED = (
    "MLflow gets no metrics, because the server refuses this job. Start the job with MLFLOW_TRACKING_TOKEN, or "
    "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, and it sends the whole curve. "
    "For an ARN, give the job's role the right to use that server."
)


class MLflow:
    """Sends from a thread of its own, and catches up after an outage or a restart.

    The server's run is found by a tag, because its own id cannot be chosen, and the server may be down at the start.
    """

    def __init__(self, config: Config, curve: Curve, earlier_metrics: RecordFile | None) -> None:
        self.config = config
        self.curve = curve
        self._earlier_metrics = earlier_metrics
        self._unsent: collections.deque[dict[str, Any]] = collections.deque()
        self._final_status: str | None = None
        self._wake = threading.Event()
        self._obstacle: str | None = None  # Why the last request has failed.
        self._thread = threading.Thread(target=self._run, name="mlflow", daemon=True)
        self._thread.start()

    def log(self, record: dict[str, Any]) -> None:
        self._unsent.append(record)

    def close(self, status: str) -> None:
        """Waits only for a server that has been answering. The next start sends whatever is left."""
        self._final_status = status
        self._wake.set()
        deadline = time.monotonic() + _LAST_TRY_S
        while self._thread.is_alive() and not self._obstacle and time.monotonic() < deadline:
            self._thread.join(0.1)

    def _run(self) -> None:
        import mlflow  # Takes seconds.

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        mlflow.set_tracking_uri(self.config.log.mlflow_uri or "")  # SageMaker's plugin signs for this address.
        run: str | None = None
        sent_tokens = -1.0
        while True:
            final_status = self._final_status
            try:
                client = mlflow.MlflowClient(self.config.log.mlflow_uri)
                if run is None:
                    run, sent_tokens = self._find_run(client)
                self._send_earlier_metrics(client, run, sent_tokens)
                self._send(client, run, sent_tokens)
                if final_status:
                    client.set_terminated(run, final_status)
                    return
                self._obstacle = None
            except Exception as error:  # Whatever is wrong with tracking, training goes on.
                obstacle = _REFUSED if _lacks_credentials(error) else _UNREACHABLE
                if obstacle != self._obstacle:
                    console.warn(f"{obstacle} The client said: {str(error)[:200]}")
                self._obstacle = obstacle
                run = None  # A request may have arrived although its answer did not, so the server is asked again.
                if final_status:
                    return
            self._wake.wait(_SEND_EVERY_S)

    def _find_run(self, client: Any) -> tuple[str, float]:
        """Returns the server's id for the run, and the tokens of the last step that it has."""
        name = self.config.log.mlflow_experiment
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        of_this_run = client.search_runs([experiment_id], f"tags.`{_RUN_TAG}` = '{self.curve.run_id}'")  # Newest first.
        replaced = [each for each in of_this_run if self._curve_of(each) in self.curve.replaces]
        current = next((each for each in of_this_run if self._curve_of(each) == self.curve.id), None)
        if current is None:
            tags = _users_tags(replaced[0]) if replaced else {}
            tags |= {_RUN_TAG: self.curve.run_id, _CURVE_TAG: self.curve.id}
            current = client.create_run(experiment_id, tags=tags, run_name=Path(self.config.run.dir).name)
        for each in replaced:
            self._retire(client, each.info.run_id)
        self._send_settings(client, current)
        client.update_run(current.info.run_id, status="RUNNING")
        return current.info.run_id, current.data.metrics.get("tokens", -1)

    def _send_settings(self, client: Any, run: Any) -> None:
        """Logs the config. A parameter can be set only once, so what a later start changes goes into tags."""
        from mlflow.entities import Param, RunTag

        settings = {key: str(value)[:_LONGEST_PARAMETER] for key, value in self.config.flat().items()}
        first = run.data.params
        new = [Param(key, value) for key, value in settings.items() if key not in first]
        changed = [RunTag(f"now.{key}", value) for key, value in settings.items() if first.get(key, value) != value]
        client.log_batch(run.info.run_id, params=new, tags=changed)

    def _curve_of(self, run: Any) -> str:
        return run.data.tags.get(_CURVE_TAG, self.curve.run_id)

    def _retire(self, client: Any, run: str) -> None:
        """Moves a run that holds discarded steps to MLflow's deleted runs, from where it can be restored."""
        from mlflow.exceptions import MlflowException

        with contextlib.suppress(MlflowException):  # A user who may not delete still sees the name.
            client.update_run(run, status="KILLED", name=f"{Path(self.config.run.dir).name} (discarded)")
            client.delete_run(run)

    def _send_earlier_metrics(self, client: Any, run: str, sent_tokens: float) -> None:
        """Sends what the server lacks of earlier starts, straight from their file."""
        if self._earlier_metrics:
            missing = self._earlier_metrics.starting_with(lambda record: record["tokens"] > sent_tokens)
            for records in batched(missing, _STEPS_IN_A_REQUEST):
                _log(client, run, records)
            self._earlier_metrics = None

    def _send(self, client: Any, run: str, sent_tokens: float) -> None:
        while self._unsent:
            records = [self._unsent[index] for index in range(min(len(self._unsent), _STEPS_IN_A_REQUEST))]
            _log(client, run, [record for record in records if record["tokens"] > sent_tokens])
            for _ in records:
                self._unsent.popleft()


def _lacks_credentials(error: Exception) -> bool:
    from mlflow.exceptions import MlflowException

    return isinstance(error, MlflowException) and error.get_http_status_code() in (401, 403)


def _users_tags(run: Any) -> dict[str, str]:
    """Returns the tags and the description that people have given a run."""
    tags = run.data.tags.items()
    return {key: value for key, value in tags if key == _DESCRIPTION_TAG or not key.startswith(("mlflow.", "now."))}


def _log(client: Any, run: str, records: list[dict[str, Any]]) -> None:
    from mlflow.entities import Metric

    now = round(time.time() * 1000)
    points = [
        Metric(re.sub(r"[^\w/-]", "_", name), value, now, record["step"])
        for record in records
        for name, value in scalars(record).items()
    ]
    client.log_batch(run, metrics=points)
