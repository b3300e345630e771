"""What a GPU host needs before its first step. The devices, the driver and the libraries are made-up files."""

import getpass
import tempfile
from pathlib import Path

import pytest

from entrypoint import checks
from entrypoint.host import devices, network
from entrypoint.launch import environment
from entrypoint.platforms.base import Platform
from tests.support.in_process import job_for
from trainer.config.schema import ParallelConfig
from trainer.errors import InputError

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040)."


def gpu_job(*settings):
    return job_for("llama3.1-8b-gpu", *settings, devices=devices.Devices("cuda", 8, "H100 80GB"))


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """A host with NVIDIA's device node, and a torch that finds no device and says why only when asked."""
    Path("nvidiactl").touch()
    Path("torch.py").write_text(f"""
class accelerator:
    current_accelerator = lambda check_available: None
class cuda:
    def init():
        raise RuntimeError({TOO_OLD!r})
""")
    monkeypatch.setattr(devices, "_DEV", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_driver_that_torch_cannot_use_is_an_error_in_torchs_words(old_driver, device):
    with pytest.raises(InputError, match="found version 12040.*\n.*driver 580.*parallel.device=cpu"):
        devices.detect(ParallelConfig(device=device), {})


def test_the_cpu_can_still_be_chosen_beside_such_a_driver(old_driver):
    assert devices.detect(ParallelConfig(device="cpu"), {}).kind == "cpu"
    assert devices.detect(ParallelConfig(), {"CUDA_VISIBLE_DEVICES": ""}).kind == "cpu"


@pytest.mark.parametrize(
    ("driver", "libraries", "variables", "level"),
    [
        ("efa", {}, {}, "fail"),
        ("efa", {"libnccl-net.so": "libfabric.so.1"}, {}, "ok"),
        ("efa", {"libnccl-net.so": "libibverbs.so.1"}, {}, "fail"),  # Another maker's plugin.
        ("efa", {"libnccl-net-ofi.so": "libfabric.so.1"}, {}, "fail"),  # NCCL does not look for that name by itself.
        ("efa", {"libnccl-net-ofi.so": "libfabric.so.1"}, {"NCCL_NET_PLUGIN": "ofi"}, "ok"),
        ("efa", {"libnccl-net-ofi.so": "libfabric.so.1"}, {"NCCL_NET_PLUGIN": "lib/libnccl-net-ofi.so"}, "ok"),
        ("efa", {"libnccl-net.so": "libfabric.so.1", "libnccl-net-spcx.so": ""}, {"NCCL_NET_PLUGIN": "spcx"}, "fail"),
        ("efa", {"libnccl-net.so": "libfabric.so.1"}, {"NCCL_NET_PLUGIN": "none"}, "fail"),
        ("efa", {}, {"NCCL_NET": "Socket"}, "ok"),
        ("mlx5_core", {}, {}, "ok"),
        (None, {}, {}, "warn"),
    ],
)
def test_nodes_do_not_fall_back_to_tcp_in_silence(tmp_path, monkeypatch, driver, libraries, variables, level):
    Path("lib").mkdir()
    for name, needs in libraries.items():
        Path("lib", name).write_text(needs)
    if driver:
        for folder in ("infiniband/uverbs0", "class/infiniband/card/device", driver):
            Path(folder).mkdir(parents=True)
        Path("class/infiniband/card/device/driver").symlink_to(tmp_path / driver)
    for name in ("DEV", "SYS"):
        monkeypatch.setattr(network, name, tmp_path)
    for name, value in {"LD_LIBRARY_PATH": str(tmp_path / "lib"), **variables}.items():
        monkeypatch.setenv(name, value)
    [finding] = checks.QUICK["EFA"](gpu_job("parallel.nodes=2"), Platform("test"))
    assert finding.level == level and (level == "ok" or "NCCL_NET=Socket" in finding.text)
    assert not list(checks.QUICK["EFA"](gpu_job(), Platform("test")))


def test_several_ranks_get_the_kernel_launcher_that_releases_the_gil():
    for ranks, setting in ((1, None), (8, "0")):
        found = environment.rank_environment(gpu_job(f"parallel.procs_per_node={ranks}"), Platform("test"), {})
        assert found.get("TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER") == setting


def test_triton_compiles_into_a_local_folder_and_the_users_own_caches_win():
    def caches(**user):
        found = environment.rank_environment(gpu_job("run.dir=/fsx/runs/a"), Platform("test"), user)
        return found["TRITON_CACHE_DIR"], found["TORCHINDUCTOR_CACHE_DIR"]

    triton, inductor = caches()
    assert Path(triton).parent == Path(tempfile.gettempdir()) and inductor == "/fsx/runs/compile-cache/inductor"
    assert caches(TRITON_CACHE_DIR="/nvme/t", TORCHINDUCTOR_CACHE_DIR="/nvme/i") == ("/nvme/t", "/nvme/i")
    assert caches(TORCHINDUCTOR_CACHE_DIR=f"/tmp/torchinductor_{getpass.getuser()}") == (triton, inductor)
