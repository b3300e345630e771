"""Which backend drives which device, and what plan, doctor and render know of each pair."""

import json
import re
from pathlib import Path

import pytest
import yaml

from entrypoint import checks
from entrypoint.cli import main
from entrypoint.host.devices import Devices
from entrypoint.launch.environment import rank_environment
from entrypoint.platforms.base import Platform
from entrypoint.stacks import precompile
from entrypoint.stacks.receipts import Receipt
from tests.support.in_process import job_for
from trainer.errors import InputError
from trainer.job.device_kinds import device_kind

XLA, NATIVE = "2.9.0.2.11.19912+e48cd891", "2.14.3.1.0"
TRN2 = Devices("neuron", 64, "trn2", 2)


@pytest.fixture
def install(monkeypatch):
    def install(version):
        Path("torch_neuronx-0.dist-info").mkdir()
        Path("torch_neuronx-0.dist-info/METADATA").write_text(f"Name: torch-neuronx\nVersion: {version}\n")
        monkeypatch.syspath_prepend(Path.cwd())

    return install


@pytest.mark.parametrize(
    ("installed", "chip", "backend"),
    [(XLA, "trn1", "neuron"), (XLA, "trn2", "neuron"), (NATIVE, "trn2", "native"), (NATIVE, "trn3", "native")],
)
def test_auto_goes_by_the_installed_torch_neuronx(install, installed, chip, backend):
    install(installed)
    assert job_for("tiny", "parallel.procs_per_node=1", devices=Devices("neuron", 2, chip, 1)).layout.backend == backend


@pytest.mark.parametrize(
    ("devices", "settings", "message"),
    [
        (Devices("neuron", 32, "trn1"), [], "native backend does not run on trn1"),
        (Devices("neuron", 64, "trn3", 2), ["parallel.backend=neuron"], "neuron backend does not run on trn3"),
        (Devices("cpu"), ["parallel.backend=neuron"], "needs Trainium"),
        (TRN2, ["parallel.tp=8"], "trn2 cannot connect.*nearest valid parallel.tp is 4"),
        (TRN2, ["precompile.cache=s3://bucket/cache"], "needs a folder"),
        (TRN2, ["parallel.replicas=3"], "must divide the 16 data-parallel ranks"),
        (TRN2, ["parallel.replicas=2", "parallel.backend=neuron"], "needs parallel.backend=native"),
    ],
)
def test_what_a_backend_cannot_do_is_refused(devices, settings, message):
    with pytest.raises(InputError, match=message):
        job_for("llama3.1-8b-trn2-native", *settings, devices=devices)


def test_tp_may_exceed_the_kv_heads_on_torch_neuron_and_is_named_as_unconfirmed(capsys):
    job = job_for("llama3.1-8b-trn2-native", "parallel.tp=16", devices=TRN2)

    assert job.layout.tp == 16
    assert "parallel.tp is 16, which is not confirmed to work on TorchNeuron" in capsys.readouterr().err


def test_the_checks_name_the_wrong_image_and_a_length_that_flash_does_not_take(install):
    install(XLA)
    job = job_for("llama3.1-8b-trn2-native", "data.seq_len=1000", devices=TRN2)
    [stack], [attention] = (
        checks.findings(checks.QUICK[name], job, Platform("test")) for name in ("stack", "attention")
    )
    assert stack.level == "fail" and XLA in stack.text and "multiple of 512" in attention.text


@pytest.mark.parametrize(("length", "advised"), [(2560, False), (4096, True)])
def test_a_length_that_aws_does_not_advise_for_flash_is_named(length, advised):
    job = job_for("llama3.1-8b-trn2-native", f"data.seq_len={length}", devices=TRN2)
    findings = checks.findings(checks.QUICK["attention"], job, Platform("test"))
    assert ["multiple of 2048" in finding.text for finding in findings] == ([] if advised else [True])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("parallel.replicas=2", ["replicas"]),
        ("parallel.cp=2", ["cp"]),
        ("parallel.nodes=2 parallel.pp=4", ["pp"]),
        ("parallel.nodes=4 parallel.pp=2 parallel.replicas=2", []),
        ("parallel.nodes=2 parallel.host_collectives=true", ["host_collectives"]),
        ("parallel.host_collectives=true", []),
    ],
)
def test_a_layout_that_aws_has_not_shown_on_torch_neuron_is_named(settings, named, capsys):
    job_for("llama3.1-8b-trn2-native", *settings.split(), devices=TRN2)
    assert re.findall(r"warning: parallel\.(\w+)", capsys.readouterr().err) == named


def test_host_collectives_reach_the_ranks_and_the_receipt():
    off = job_for("llama3.1-8b-trn2-native", devices=TRN2)
    on = job_for("llama3.1-8b-trn2-native", "parallel.host_collectives=true", devices=TRN2)
    assert "TORCH_NEURONX_ENABLE_HOST_CC" not in rank_environment(off, Platform("test"), {})
    assert rank_environment(on, Platform("test"), {})["TORCH_NEURONX_ENABLE_HOST_CC"] == "1"
    receipt = Receipt(precompile.graph_settings(off), [])
    assert receipt.differences(precompile.graph_settings(on)) == ["parallel.host_collectives was False, is True"]


def test_a_profile_on_torch_neuron_has_the_device_and_goes_into_the_run():
    job = job_for("llama3.1-8b-trn2-native", "train.profile_steps=3", "run.dir=/runs/8b", devices=TRN2)
    environment = rank_environment(job, Platform("test"), {})
    assert environment["TORCH_NEURONX_PROFILE_OUTPUT_DIR"] == "/runs/8b/profiles/neuron"
    assert "device" in environment["TORCH_NEURONX_PROFILE_MODES"].split(",")


@pytest.mark.parametrize("size", ["8b", "70b"])
@pytest.mark.parametrize("instance", ["trn2.48xlarge", "trn2u.48xlarge", "trn3.48xlarge"])
def test_the_recipes_fit_and_get_torchneurons_variables(size, instance, capsys):
    arguments = [f"--config=llama3.1-{size}-trn2-native", f"parallel.instance_type={instance}", "--json", "--check"]
    assert main(["plan", *arguments]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["layout"]["tp"], plan["layout"]["dp"]) == (4, {"8b": 16, "70b": 64}[size])
    assert plan["config"]["train.compile"]
    assert plan["config"]["train.recompute"] != "none"
    assert plan["environment"]["TORCH_NEURONX_NEFF_CACHE_DIR"].endswith("compile-cache/neff")
    assert not [name for name in plan["environment"] if name.startswith(("XLA", "PJRT", "TORCHINDUCTOR"))]


def test_replicas_take_more_memory_and_send_less(capsys):
    plans = []
    for replicas in (1, 4):
        assert (
            main(["plan", "--config=llama3.1-8b-gpu", "parallel.nodes=4", f"parallel.replicas={replicas}", "--json"])
            == 0
        )
        plans.append(json.loads(capsys.readouterr().out))
    assert plans[1]["memory_bytes"]["optimizer"] == 4 * plans[0]["memory_bytes"]["optimizer"]
    assert plans[1]["traffic_bytes_per_token"] < plans[0]["traffic_bytes_per_token"]


def test_gaudi_gets_its_variables_its_runtime_and_its_resource(capsys):
    job = job_for("tiny", "train.micro_batch_size=2", devices=Devices("hpu", 8))
    assert rank_environment(job, Platform("test"), {})["PT_HPU_LAZY_MODE"] == "0"
    gaudi = ["--config=tiny", "parallel.device=hpu", "parallel.procs_per_node=8", "train.micro_batch_size=2"]
    assert main(["render", "docker", *gaudi]) == 0 and "--runtime=habana" in capsys.readouterr().out
    assert main(["render", "kuberay", *gaudi]) == 0
    assert "'habana.ai/gaudi': '8'" in str(list(yaml.safe_load_all(capsys.readouterr().out)))
    assert main(["plan", "--config=small-gpu", *gaudi[1:3]]) == 0 and "8 hpu ranks" in capsys.readouterr().out
    assert main(["render", "slurm", "--image=x", *gaudi]) == 2 and "pyxis" in capsys.readouterr().err
    assert main(["plan", *gaudi, "data.document_mask=true"]) == 2
    assert "data.document_mask does not run on the hpu device" in capsys.readouterr().err
    assert main(["doctor", *gaudi]) == 2 and "PyTorch finds none" in capsys.readouterr().out


def test_an_unknown_device_is_trusted_with_nothing():
    kind = device_kind("xpu")
    assert not (kind.honours_fused_hooks or kind.has_fused_adamw or kind.has_mean_reduction)


@pytest.mark.parametrize(("fake", "message"), [("trn2.48xlarge", "native backend"), ("p5.48xlarge", "trn2 or trn3")])
def test_a_made_up_device_passes_for_none_on_the_neuron_backend(fake, message, monkeypatch, capsys):
    monkeypatch.setenv("NEURON_RT_FAKE_INSTANCE_TYPE", fake)
    assert main(["doctor", "--config=llama3.1-8b-trn2"]) == 2 and message in capsys.readouterr().out


def test_render_says_which_backend_it_assumes_for_trn2(capsys):
    assert main(["render", "docker", "--config=llama3.1-8b-trn2", "parallel.backend=auto"]) == 0
    assert "for the neuron backend, and trn2 has two" in capsys.readouterr().err
