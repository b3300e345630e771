import json
import re
import resource
import shutil
import types
from pathlib import Path

import pytest

from entrypoint.checks import host, lasting
from entrypoint.cli import main
from entrypoint.host import mounts, network, neuron_cores
from entrypoint.launch import supervisor
from entrypoint.launch.stopping import StopRequest
from tests.support.small import write_tokens
from trainer.config.schema import ModelConfig
from trainer.model.hf_config import resolve_shape


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """On a sound trn1.32xlarge. Returns the exit status and the lines that are not ok."""
    for name in [*(f"dev/neuron{n}" for n in range(16)), "dev/infiniband/uverbs0", "lib/libnrt.so.2.30.51.0"]:
        Path(name).mkdir(parents=True)
    Path("driver").write_text("2.26.10.0\n")
    Path("mounts").write_text("1 0 0:1 / / rw - lustre server:/ rw\n")
    write_tokens("tokens", range(9000))
    for module, places in {
        neuron_cores: {"DEV": "dev"},
        network: {"DEV": "dev", "SYS": "sys"},
        host: {"DRIVER_VERSION": "driver", "RUNTIME_FOLDER": "lib"},
        mounts: {"MOUNT_TABLE": "mounts"},
    }.items():
        for name, path in places.items():
            monkeypatch.setattr(module, name, tmp_path / path)
    monkeypatch.setattr(lasting, "mount_of", lambda _: None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=2**40, free=2**40))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 2**20))

    def doctor(*settings, command="doctor"):
        status = main([command, "--config=llama3.1-8b-trn1", "data.path=tokens", "parallel.nodes=2", *settings])
        lines = "".join(capsys.readouterr()).splitlines()
        return status, [line for line in lines if not line.startswith("ok") and "nothing was precompiled" not in line]

    return doctor


def test_a_sound_host_passes(doctor):
    assert doctor() == (0, [])


def sizes(total, free):
    return lambda patch: patch(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=total, free=free))


def newer_runtime(_):
    Path("driver").write_text("2.30.2.0")
    Path("lib/libnrt.so.2.30.51.0").rename("lib/libnrt.so.2.34.10.0")


def runtime_of_torch_neuron(_):
    Path("driver").write_text("2.30.2.0")
    Path("lib/libnrt.so.2.30.51.0").rename("lib/libnrt.so.2.35.1.0")


def locked_cache(_):
    Path("runs/compile-cache/neuronxcc-2/MODULE_1+a").mkdir(parents=True)
    Path("runs/compile-cache/neuronxcc-2/MODULE_1+a/model.hlo_module.pb.lock").touch()


@pytest.mark.parametrize(
    ("harm", "setting", "line"),
    [
        (lambda _: Path("dev/neuron15").rmdir(), "", "fail +devices .*--device /dev/neuron15"),
        (lambda _: Path("driver").write_text("2.29.0.0"), "", "fail +driver .*aws-neuronx-dkms=2.26.*NEURON_RUNTIME"),
        (lambda _: Path("driver").write_text("2.28.0.0"), "", "warn +driver .*untested"),
        (newer_runtime, "", "warn +driver .*untested.*asynchronous execution"),
        (runtime_of_torch_neuron, "", "warn +driver .*needs driver 2.31"),
        (lambda _: None, "parallel.tp=8", "warn +graph size .*may not compile"),
        (lambda _: Path("dev/infiniband/uverbs0").rmdir(), "", "warn +EFA .*--device /dev/infiniband"),
        (sizes(2**26, 2**40), "", "warn +shared memory .*--shm-size"),
        (sizes(2**40, 10**11), "", "warn +disk .*385.5 GB more"),
        (sizes(2**40, 9 * 10**10), "", "fail +disk .*Not even one fits"),
        (lambda patch: patch(resource, "getrlimit", lambda _: (1024, 4096)), "", "warn +open files .*--ulimit"),
        (lambda _: None, "run.dir=driver/run", "fail +file systems .*run.dir"),
        (lambda _: Path("mounts").write_text("1 0 0:1 / / rw - ext4 disk rw\n"), "", "warn +sharing .*ext4"),
        (lambda _: None, "model.overrides.vocab_size=5000", "fail +data .*token id"),
        (lambda _: None, "data.tokenizer=bytes", "fail +tokenizer .*token id"),
        (lambda _: None, "parallel.tp=2", "warn +memory .*parallel.tp=32"),
        (
            lambda patch: patch(shutil, "which", lambda _: None),
            "parallel.device=cpu parallel.tp=1 train.compile=true",
            "fail +compiler .*Install g",
        ),
        (locked_cache, "", "fail +compile cache .*clear-locks"),
    ],
)
def test_each_check_can_fail_and_names_its_fix(doctor, monkeypatch, harm, setting, line):
    harm(monkeypatch.setattr)
    status, lines = doctor(*setting.split())
    assert any(re.match(line, found) for found in lines), lines
    assert status == (2 if line.startswith("fail") else 0)


def test_tokens_from_another_tokenizer_than_the_weights_are_pointed_out(doctor):
    Path("text.txt").write_text("text " * 2000)
    assert main(["prepare", "text.txt", "--tokenizer=bytes", "--out=bytes-tokens"]) == 0
    Path("weights").mkdir()
    Path("weights/config.json").write_text(json.dumps(resolve_shape(ModelConfig("llama3.1-8b")).to_hf()))
    _, lines = doctor("data.path=bytes-tokens", "model.init_from=weights")
    assert any(re.match("warn +data .*id 256, but the model's begin with 128000", line) for line in lines), lines


def test_s3_access_is_tried(doctor, s3):
    assert doctor(f"checkpoint.dir={s3.url}/run") == (0, [])
    s3.fails = lambda method, path: method == "PUT"
    status, [line] = doctor(f"checkpoint.dir={s3.url}/run")
    assert status == 2 and re.match("fail +S3 .*PutObject", line)


def test_a_compile_cache_on_s3_is_tried_before_training(doctor, s3):
    s3.deny("s3:PutObject")
    status, [line] = doctor(f"precompile.cache={s3.url}/cache", command="train")
    assert status == 2 and re.match("error: precompile.cache .*Allow s3:PutObject ", line)


def test_the_quick_checks_run_before_training(doctor):
    Path("driver").write_text("2.29.0.0")
    status, [line] = doctor(command="train")
    assert status == 2 and "needs runtime 2.33" in line


def test_a_start_warns_of_a_stop_that_cannot_fit_and_of_a_graph_that_may_not_compile(doctor, monkeypatch):
    monkeypatch.setattr(supervisor, "supervise", lambda *_: 0)
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    monkeypatch.setattr(StopRequest, "listen", lambda _: None)
    _, lines = doctor("checkpoint.grace_s=30", "parallel.tp=8", command="train")
    assert "may not compile" in lines[0] and "longer than the 30 s" in lines[1]
