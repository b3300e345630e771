import gc
import os

import pytest

from tests.support.offline import SWITCHES

pytest_plugins = ["tests.support.tiers", "tests.support.trainium_skips"]

for name in [
    name for name in os.environ if name.startswith(("TRAINER_", "LLAMA_TRAINER_IMAGE", "AWS_", "RAY_ADDRESS"))
]:
    del os.environ[name]
os.environ.update(SWITCHES)
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and waiting threads would spin.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  At Ray's own 15, the other tests would starve its workers.
gc.set_threshold(100_000)  # By default, it goes over the millions of objects that torch imports again and again.


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PJRT_DEVICE", raising=False)  # Lightning imports torch-xla where it can, and that sets it.


@pytest.fixture(scope="session")
def small_config(tmp_path_factory):
    from tests.support.small import write_small_config

    return write_small_config(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def unbroken(small_config, tmp_path_factory):
    """The folder of the small config's whole run, in one process."""
    from tests.support.in_process import train_here

    folder = tmp_path_factory.mktemp("unbroken")
    train_here(small_config, f"run.dir={folder}")
    return folder


@pytest.fixture
def train(small_config):
    """Trains the small config in this process, into ./run."""
    from tests.support.in_process import train_here

    return lambda *settings, **options: train_here(small_config, "run.dir=run", *settings, **options)


@pytest.fixture
def start_command():
    """Starts the installed command with a list of arguments. Ends what is still running afterwards."""
    from tests.support.command import Started

    started = []

    def start_command(arguments, **options):
        started.append(Started(arguments, **options))
        return started[-1]

    yield start_command
    for process in started:
        process.kill()


@pytest.fixture
def start(start_command, small_config):
    """Starts the installed command on the small config, into ./run."""

    def start(*settings, **options):
        return start_command(["train", "--config", small_config, "run.dir=run", *settings], **options)

    return start


@pytest.fixture(scope="session")
def _fork_server(tmp_path_factory):
    from tests.support.command import start_fork_server

    server = start_fork_server(tmp_path_factory.mktemp("fork") / "socket")
    yield server.address
    server.kill()


@pytest.fixture
def forked(_fork_server, monkeypatch):
    """The ranks that the test starts are forked from a warm interpreter. See tests.support.fork_server."""
    from tests.support.fork_server import ADDRESS

    monkeypatch.setenv(ADDRESS, str(_fork_server))


@pytest.fixture
def s3(monkeypatch):
    from tests.support.s3 import S3Server

    with S3Server() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
