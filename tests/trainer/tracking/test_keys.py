"""A tracker that refuses the job is not taken for one that is down. Both tests run the real client."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.command import wait_until
from tests.support.wandb_server import WandbServer
from trainer.config.schema import Config
from trainer.tracking.curves import Curve
from trainer.tracking.mlflow import MLflow
from trainer.tracking.wandb import WeightsAndBiases
from trainer.util import console

pytestmark = pytest.mark.heavy


def first_warning(tracker, settings, monkeypatch):
    warnings = []
    monkeypatch.setattr(console, "warn", warnings.append)
    started = tracker(Config().updated({"run.dir": "run"} | settings), Curve("id", "id", replaces=[]), None)
    wait_until(lambda: warnings)
    started.close("FINISHED")
    started._thread.join(60)  # Its last try would otherwise find the server gone, and warn into the next test.
    return warnings[0]


def test_weights_and_biases_with_no_key_says_what_is_missing(monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path(name).absolute()))
    with WandbServer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("WANDB_API_KEY")
        wandb.teardown()  # The client reads its variables once in a process.
        try:
            warning = first_warning(WeightsAndBiases, {"log.wandb_project": "team/llama"}, monkeypatch)
        finally:
            wandb.teardown()
    assert "gets no metrics" in warning and "WANDB_API_KEY" in warning


@pytest.mark.parametrize(("status", "expected"), [(401, "gets no metrics"), (403, "gets no metrics"), (502, "trying")])
def test_mlflow_tells_a_refusal_from_an_outage(monkeypatch, status, expected):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # The client sets it, and this restores it.
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            warning = first_warning(MLflow, {"log.mlflow_uri": f"http://127.0.0.1:{server.server_port}"}, monkeypatch)
        finally:
            server.shutdown()
    assert expected in warning
