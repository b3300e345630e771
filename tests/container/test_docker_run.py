import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.container.engine import IMAGE, mounts
from tests.support.command import ROOT, fault_variables, held_at, reached, release, trainer, wait_until
from tests.support.offline import SWITCHES
from tests.support.small import assert_same_curve, metrics, saved_steps

pytestmark = [pytest.mark.image, pytest.mark.timeout(2400)]


def test_the_entrypoint_is_in_exec_form_and_the_image_holds_only_the_product(engine):
    config = json.loads(engine("image", "inspect", IMAGE).expect(0))[0]["Config"]
    assert config["Entrypoint"] == ["trainer"]
    assert len(config["Labels"]["org.opencontainers.image.description"].splitlines()) == 1  # As enroot needs it.
    assert [entry for entry in config["Env"] if "NVIDIA" in entry] == ["NVIDIA_DRIVER_CAPABILITIES=compute,utility"]
    assert engine.run([], "--version").expect(0) == f"trainer {config['Labels']['org.opencontainers.image.version']}\n"
    listing = engine.run([], "find", "/opt/trainer", "/work", "-type", "f").expect(0).split()
    assert {Path(path).suffix for path in listing if "accept" not in path} == {
        ".c",
        ".py",
        ".yaml",
        ".txt",
        ".toml",
        ".md",
    }
    assert "aws-cli/" in engine.run([], "aws", "--version").expect(0)  # The base's own is broken.
    assert "no Trainium device and no GPU" in engine.run([], "/opt/trainer/scripts/accept", "--dir=/tmp").expect(1)


def test_with_no_config_the_recipes_are_listed(engine):
    assert "llama3.1-8b-trn1" in engine.run([]).expect(2)


def test_it_trains_on_mounted_data_as_any_user(engine, small_config, unbroken, tmp_path):
    tmp_path.chmod(0o777)
    Path(small_config).parent.chmod(0o755)
    options = [*mounts(Path(small_config).parent, tmp_path), "--user=12345", f"--env=TRAINER_CONFIG={small_config}"]
    output = engine.run(options, f"run.dir={tmp_path}/run", "parallel.procs_per_node=2").expect(0)
    assert_same_curve("run", unbroken)
    assert "not on a mount" not in output


def test_a_run_folder_that_is_not_mounted_is_pointed_out(engine):
    assert "not on a mount" in engine.run([], "--config", "tiny", "train.max_steps=1").expect(0)


def test_a_run_on_ones_own_data_that_would_be_lost_with_its_container_is_refused(engine, small_config):
    assert "not on a mount" in engine.run(mounts(Path(small_config).parent), "--config", small_config).expect(2)


def test_a_mounted_neuron_device_is_counted(engine):
    output = engine.run(["--device=/dev/null:/dev/neuron0"], "--config", "llama3.1-8b-trn1").expect(2)
    assert "only 2 NeuronCores are mounted" in output
    assert "--device /dev/neuron1 " in output and "--device /dev/neuron0" not in output


def test_stopping_the_container_saves_and_the_same_command_continues(engine, small_config, tmp_path):
    options = mounts(Path(small_config).parent, tmp_path)
    command = ["--config", small_config, f"run.dir={tmp_path}/run", "train.max_steps=1e5", "checkpoint.every_steps=0"]
    first = engine.run(options, *command, "train.stop_after_steps=1e4").wait_for("step=3 ")
    engine("stop", "--time=60", first.container).expect(0)
    first.expect(75)
    [stopped_at] = saved_steps()
    engine.run(options, *command, "train.stop_after_steps=2").expect(0)
    assert [record["step"] for record in metrics()] == list(range(1, stopped_at + 3))


def test_the_detached_script_finishes_a_run_whose_container_was_killed(engine, small_config, unbroken):
    name = f"trainer-test-{uuid.uuid4().hex[:8]}"
    # With any --ulimit, podman goes back to a default for the others that a nested container may not set.
    extra = ["--network=none", "--ulimit=nproc=16384:16384", *mounts(ROOT / "tests", Path.cwd())]
    Path("site.json").write_text(json.dumps({"docker": extra, "env": SWITCHES | fault_variables(held_at(6))}))
    flags = [f"--image={IMAGE}", f"--name={name}", "--detach", "--patch=site.json"]
    said = trainer("render", "docker", *flags, "--config", small_config, "run.dir=run", "run.max_restarts=1")
    Path("train.sh").write_text(said[said.index("#!") :])
    Path("bin").mkdir()
    Path("bin/docker").symlink_to(shutil.which(engine.name))
    environment = os.environ | engine.env | {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}"}
    try:
        subprocess.run(["bash", "train.sh"], env=environment, check=True)
        wait_until(lambda: reached(6)() and saved_steps())
        engine("kill", name).expect(0)
        release()
        subprocess.run(["flock", "run/node-0.log", "true"], check=True, timeout=300)  # The loop holds that lock.
    finally:
        engine("stop", name).process.wait()
    assert "status 137" in (log := Path("run/node-0.log").read_text()) and "after step 4" in log
    assert_same_curve("run", unbroken)


def test_a_users_own_script_trains_the_images_model_through_its_torchrun(engine, tmp_path):
    Path("mine.py").write_text("""
import sys, torch, pytorch_lightning as pl
from trainer.backends.native.ops import NativeOps
from trainer.config.schema import ModelConfig
from trainer.model.hf_config import resolve_shape
from trainer.model.llama import Llama
from trainer.model.partition import Partition

class Mine(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Llama(NativeOps(Partition(resolve_shape(ModelConfig("tiny"))))).to_empty(device="cpu")
        self.model.set_positions(2, torch.device("cpu"))
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.1)
        self.losses = []

    def training_step(self, batch, _):
        self.losses.append(self.model(batch, batch))
        return self.losses[-1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

trainer = pl.Trainer(devices=2, strategy="ddp", max_steps=3, enable_progress_bar=False)
trainer.fit(mine := Mine(), torch.utils.data.DataLoader(torch.ones(8, 2, dtype=torch.long)))
assert mine.losses[2] < mine.losses[0]
print(f"{trainer.global_step} steps on {trainer.world_size} ranks with {sys.argv[1:]}")
""")
    options = [*mounts(tmp_path), "--env=GLOO_SOCKET_IFNAME=lo"]
    arguments = ["--config", "a b", "optim.lr=$HOME"]  # They are the script's, although they look like the trainer's.
    output = engine.run(options, "torchrun", "--nproc-per-node=2", tmp_path / "mine.py", *arguments).expect(0)
    assert output.count(f"3 steps on 2 ranks with {arguments}") == 2
