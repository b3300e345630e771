import contextlib
import functools
import os
import socket
import struct
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from entrypoint.cli import main
from tests.support import faults
from tests.support.command import Started, free_port, wait_until
from tests.support.small import learnable_tokens, metrics, write_tokens
from tests.support.wandb_server import WandbServer
from trainer.config.schema import Config
from trainer.runs.folder import RunFolder
from trainer.tracking.curves import Curve, begin_curve


def crash_once_at(step, monkeypatch):
    pending = {step}

    def crash(current, *_):
        if current in pending:
            pending.clear()
            raise ZeroDivisionError

    faults.before_step(crash, monkeypatch.setattr)


def curve(key):
    return [(record["step"], pytest.approx(record[key])) for record in metrics() if key in record]


def test_tensorboard_has_one_curve_although_steps_were_run_twice(train, monkeypatch):
    train("train.stop_after_steps=4")
    crash_once_at(7, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        train()
    train()
    events = EventAccumulator("run/tensorboard", purge_orphaned_data=False).Reload()
    for key in ("loss", "val_loss", "lr"):
        assert [(point.step, point.value) for point in events.Scalars(key)] == curve(key)
    train("run.dir=without", "log.tensorboard_dir=null", "train.max_steps=1")
    assert not Path("without/tensorboard").exists()


@contextlib.contextmanager
def mlflow_server(port):
    import mlflow

    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", "--backend-store-uri=sqlite:///mlflow.db"]
    quiet = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    server = Started(["server", *options], env=quiet, program=[sys.executable, "-m", "mlflow"])
    try:
        server.wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
        wait_until(lambda: client.search_experiments())
        yield client
    finally:
        server.kill()


def discard_steps_in_every_way(train, monkeypatch):
    """Yields after a rollback by hand, after an automatic one, and after a crash and a resume at another rate."""
    path = write_tokens("tokens", learnable_tokens(16 * 4000 + 1, seed=3))
    settings = [f"data.path={path}", "train.global_batch_size=4", "train.micro_batch_size=4", "train.max_steps=70"]
    settings += ["optim.lr=0.01", "optim.schedule=constant", "eval.every_steps=0", "checkpoint.every_steps=10"]
    train(*settings, "train.stop_after_steps=15")
    assert main(["rollback", "run", "--to=10"]) == 0
    train(*settings, "train.stop_after_steps=3")
    yield
    with monkeypatch.context() as patches:
        faults.high_loss(range(43, 47), patches.setattr)
        train(*settings, "train.on_spike=rollback", "train.stop_after_steps=37")
    assert [event["to_step"] for event in RunFolder("run").events() if event["event"] == "rollback"] == [10, 40]
    yield
    crash_once_at(58, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        train(*settings)
    train(*settings, "optim.lr=0.002")
    yield


@pytest.mark.slow
def test_mlflow_shows_only_the_steps_that_stand(train, monkeypatch):
    from mlflow.entities import ViewType

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    port = free_port()
    tracked = functools.partial(train, f"log.mlflow_uri=http://127.0.0.1:{port}")
    with mlflow_server(port) as client:
        for count, _ in enumerate(discard_steps_in_every_way(tracked, monkeypatch), 1):
            [run] = client.search_runs(["0"])
            points = client.get_metric_history(run.info.run_id, "loss")
            assert sorted((point.step, point.value) for point in points) == curve("loss")
            assert run.data.metrics["tokens"] == metrics()[-1]["tokens"]
            discarded = client.search_runs(["0"], run_view_type=ViewType.DELETED_ONLY)
            assert [each.info.run_name for each in discarded] == ["run (discarded)"] * count
            if count == 1:
                client.set_tag(run.info.run_id, "team", "ours")
    assert (run.info.run_name, run.info.status, run.data.tags["team"]) == ("run", "FINISHED", "ours")


@pytest.mark.slow
def test_weights_and_biases_shows_only_the_steps_that_stand(train, monkeypatch):
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("home").absolute()))
    tracked = functools.partial(train, "log.wandb_project=team/llama")
    with WandbServer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        wandb.teardown()  # The client reads its variables once in a process.
        try:
            for count, _ in enumerate(discard_steps_in_every_way(tracked, monkeypatch), 1):
                *discarded, run = server.runs.values()
                assert [(row["_step"], row["loss"]) for row in run.history] == curve("loss")
                assert (run.name, run.tags) == ("run", [])
                assert [(each.name, each.tags) for each in discarded] == [("run (discarded)", ["discarded"])] * count
        finally:
            wandb.teardown()


def test_new_settings_after_a_stop_in_good_order_continue_the_curve():
    config = Config().updated({"run.dir": "run", "checkpoint.dir": "run/checkpoints"})
    run = RunFolder("run")
    run.begin(config, None)
    run.note("started", step=0, run_id="mine")
    assert begin_curve(config, run, step=0) == Curve("mine", "mine", replaces=[])
    run.note("stopped", step=8)
    slower = config.updated({"optim.lr": 1e-5})
    assert begin_curve(slower, run, step=8).id == "mine"
    run.note("stopped", step=12)
    # The checkpoint of step 12 is damaged, so steps 9 to 12 are run again at another rate.
    assert begin_curve(config, run, step=8).replaces == ["mine"]


@pytest.mark.slow
def test_mlflow_has_one_unbroken_run_after_stops_a_crash_and_an_outage(train, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    port = free_port()
    tracked = f"log.mlflow_uri=http://127.0.0.1:{port}"
    train(tracked, "train.stop_after_steps=2")
    assert len(metrics()) == 2 and "MLflow cannot be reached" in capsys.readouterr().err

    with mlflow_server(port) as client:
        train(tracked, "train.stop_after_steps=2")
        crash_once_at(7, monkeypatch)
        with pytest.raises(ZeroDivisionError):
            train(tracked)
        # The last start goes the way of SageMaker's managed MLflow, whose plugin signs each request.
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "MLFLOW_TRACKING_URI": ""}
        for name, value in (keys | {"SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT": f"http://127.0.0.1:{port}"}).items():
            monkeypatch.setenv(name, value)
        train("log.mlflow_uri=arn:aws:sagemaker:us-west-2:111122223333:mlflow-tracking-server/mine")
        [run] = client.search_runs(["0"])
        points = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((point.step, point.value) for point in points) == curve("loss")
    assert (run.info.status, run.data.params["optim.lr"]) == ("FINISHED", "0.01")
    assert run.data.tags["now.train.stop_after_steps"] == "None"


@pytest.mark.slow
def test_weights_and_biases_has_one_run_across_restarts(train, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("home").absolute()))
    train("log.wandb_project=team/llama", "train.stop_after_steps=4")
    crash_once_at(7, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        train("log.wandb_project=team/llama")
    train("log.wandb_project=team/llama")
    files = sorted(Path("run/wandb").glob("offline-run-*/run-*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    assert {path.name for path in files} == {f"run-{RunFolder('run').run_id()}.wandb"}
    records = list(map(Record.FromString, leveldb_records(files[-1].read_bytes())))
    assert {(each.run.entity, each.run.project) for each in records if each.HasField("run")} == {("team", "llama")}
    rows = [(each.history.step.num, each.history.item) for each in records if each.HasField("history")]
    points = [
        (step, float(item.value_json)) for step, row in rows for item in row if "loss" in (item.key, *item.nested_key)
    ]
    assert points == curve("loss")


def leveldb_records(content):
    """Reads LevelDB's log format, in which the client stores an offline run, after a header of 7 bytes."""
    at, record = 7, b""
    while at + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield record
            record = b""
