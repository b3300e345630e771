"""The variables that each tracker reads, for the launch files of all platforms."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from trainer.config.schema import LogConfig

MLFLOW_SIGNS_FOR_AWS = "MLFLOW_TRACKING_AWS_SIGV4"


@dataclass(frozen=True)
class Tracker:
    name: str
    keys: tuple[str, ...]  # Any one of these variables logs the job in. The first is the usual one.
    settings: tuple[str, ...] = ()  # The other variables that its client reads.
    may_be_open: bool = False  # Its server may ask for no login.
    address_variable: str | None = None

    @property
    def variables(self) -> tuple[str, ...]:
        return self.keys + self.settings

    def describe_missing_key(self) -> str:
        if self.may_be_open:
            return f"The job has no {self.keys[0]}, nor another login, which {self.name} needs if its server asks."
        return f"The job has no {self.keys[0]}, so {self.name} will get no metrics."


WANDB = Tracker(
    "Weights & Biases",
    keys=("WANDB_API_KEY",),
    settings=("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE"),
    address_variable="WANDB_BASE_URL",
)
MLFLOW = Tracker(
    "MLflow",
    keys=("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD", MLFLOW_SIGNS_FOR_AWS),
    settings=("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_AUTH", "MLFLOW_WORKSPACE"),
    may_be_open=True,
)
DATABRICKS = Tracker(
    "Databricks",
    keys=("DATABRICKS_TOKEN", "DATABRICKS_CLIENT_SECRET"),
    settings=("DATABRICKS_HOST", "DATABRICKS_CLIENT_ID"),
)
MANAGED_MLFLOW = Tracker("SageMaker's MLflow", keys=(), settings=MLFLOW.variables)  # The job's role logs it in.


def online_trackers(log: LogConfig, variables: Mapping[str, str | None]) -> list[Tracker]:
    """Returns the trackers whose servers a job with these variables sends to."""
    trackers = []
    if log.wandb_project and variables.get("WANDB_MODE") not in ("offline", "disabled"):
        trackers.append(WANDB)
    by_beginning = {"http": MLFLOW, "databricks": DATABRICKS, "arn:": MANAGED_MLFLOW}
    for beginning, tracker in by_beginning.items():
        if (log.mlflow_uri or "").startswith(beginning):
            trackers.append(tracker)
    return trackers


def lacking_keys(log: LogConfig, variables: Mapping[str, str | None]) -> list[Tracker]:
    trackers = online_trackers(log, variables)
    return [tracker for tracker in trackers if tracker.keys and not variables.keys() & set(tracker.keys)]


def on_loopback(log: LogConfig, variables: Mapping[str, str | None]) -> list[Tracker]:
    """Returns the trackers at an address such as localhost, which in a container's own network is the container."""
    found = []
    for tracker in online_trackers(log, variables):
        address = variables.get(tracker.address_variable) if tracker.address_variable else log.mlflow_uri
        if _is_loopback(address or ""):
            found.append(tracker)
    return found


def _is_loopback(address: str) -> bool:
    try:
        host = urlsplit(address).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback or host == "0.0.0.0"
    except ValueError:  # It is a name, or no address at all.
        return False
