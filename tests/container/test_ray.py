"""Ray in containers that are started as KubeRay starts them, running the rendered jobs' own commands."""

import json
import secrets
from pathlib import Path

import pytest
import yaml

from tests.container.engine import variables
from tests.support.command import STOPPING, fault_variables, held_at, reached, release, trainer, wait_until
from tests.support.small import assert_same_curve, metrics, saved_steps

pytestmark = [pytest.mark.clusters, pytest.mark.timeout(2400)]


class Cluster:
    def __init__(self, engine, options, faults):
        self.engine, self.network = engine, engine.network("head", "a", "b", "c", "d")
        Path("ray_bootstrap_config.yaml").write_text("{}")  # In its home, this keeps the head from probing for a cloud.
        environment = fault_variables(faults) | {
            "HOME": Path.cwd(),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_JOB_STOP_WAIT_TIME_S": 300,
            "RAY_worker_niceness": 0,
        }
        self.options = [*options, *variables(environment), f"--volume={Path.cwd()}/files:/etc/trainer"]
        self.head = self._pod("head", "--head --dashboard-host=0.0.0.0 --num-cpus=0")

    def worker(self, host):
        return self._pod(host, "--address=head:6379 --num-cpus=1")

    def job(self, action, *arguments):
        return self.engine("exec", self.head, "ray", "job", action, "--address=http://127.0.0.1:8265", *arguments)

    def _pod(self, host, parameters):
        """Starts Ray past the entrypoint."""
        options = [*self.network[host], *self.options, "--shm-size=512m", "--entrypoint=/bin/bash"]
        common = (
            "--block --dashboard-agent-listen-port=52365 --metrics-export-port=8080 --object-store-memory=100000000"
        )
        command = f"ulimit -n ${{RAY_START_ULIMIT_OPEN_FILES:-65536}}; ray start {parameters} {common}"
        return self.engine.run(options, "-c", "--", command).wait_for("Ray runtime started").container


def rendered(config, *arguments):
    """Writes the ConfigMap's files, and returns the words of the last RayJob's entrypoint."""
    shared = Path.cwd().parent
    said = trainer("render", "kuberay", "--image=i", "--config", config, f"--mount={shared}", "run.dir=run", *arguments)
    files, *_, job = yaml.safe_load_all(said[said.index("# Apply") :])
    Path("files").mkdir()
    for name, content in files["data"].items():
        Path("files", name).write_text(content)
    return job["spec"]["entrypoint"].split()


def test_the_single_job_goes_from_text_to_a_checkpoint_and_a_retry_repeats_no_finished_part(
    engine, shared, small_config
):
    for name in ("web", "code"):
        Path(f"{name}.jsonl").write_text("".join(f'"{name} {number}"\n' for number in range(1000)))
    data = ["data.path=[web, code]", "data.val_path=", "data.tokenizer=bytes", "model.overrides.vocab_size=258"]
    inputs = [f"--prepare={name}={Path.cwd()}/{name}.jsonl" for name in ("web", "code")]
    command = rendered(small_config, "--single-job", *data, *inputs)  # This image has no compiler to precompile with.

    cluster = Cluster(engine, shared, held_at(6))
    job = cluster.job("submit", "--", *command).wait_for("0 of 1 have joined")  # KubeRay does not wait for workers.
    cluster.worker("a")
    job.wait_for(lambda: reached(6)() and 4 in saved_steps(), timeout=600)
    engine.clean_up()  # The head is lost, and KubeRay's next try has a new cluster.
    release()
    for name in ("web", "code"):
        Path(f"{name}.jsonl").unlink()
    cluster = Cluster(engine, shared, {})
    cluster.worker("a")
    assert "after step 4" in cluster.job("submit", "--", *command).expect(0)

    log = Path("run/job.log").read_text()
    assert (log.count("tokens from 1,000 documents"), log.count("is already")) == (2, 2)
    assert "on 1 cores of the Ray cluster" in log
    assert saved_steps()[-1] == 12 and [record["step"] for record in metrics()] == list(range(1, 13))


def test_a_ray_job_outlives_a_drained_pod_a_killed_one_and_its_own_stop(
    engine, shared, small_config, unbroken, tmp_path
):
    command = rendered(small_config, "--single-job", "parallel.nodes=2", "run.max_restarts=3")
    save_s = {3: 40, 10: 8}  # Longer than torchrun's 30 s after a signal, and than Ray's own 3 s for a job's stop.
    cluster = Cluster(engine, shared, held_at(4, 6, 11) | {"slow_commit": {"by_step": save_s}})
    worker, ray_job = cluster.worker, cluster.job

    def submit(name):
        return ray_job("submit", f"--submission-id={name}", "--", *command)

    drained, killed = worker("a"), worker("b")
    Path("text.jsonl").write_text("".join(f'"document {number}"\n' for number in range(100_000)))
    prepare = ["prepare", f"{tmp_path}/text.jsonl", "--tokenizer=bytes"]
    assert "on 2 cores of the Ray" in ray_job("submit", "--", "trainer", *prepare, f"--out={tmp_path}/by-ray").expect(0)
    trainer(*prepare, "--out=here")
    assert all(path.read_bytes() == Path("by-ray", path.name).read_bytes() for path in Path("here").iterdir())

    job = submit("first").wait_for(reached(4))

    pre_stop = engine("exec", drained, "trainer", "stop", "--drain")
    job.wait_for(STOPPING)
    release()
    pre_stop.expect(0)
    assert saved_steps() == [3]
    engine("kill", drained).expect(0)
    worker("c")

    job.wait_for(lambda: reached(6)() and 4 in saved_steps(), timeout=600)
    engine("kill", killed).expect(0)
    release()
    worker("d")

    job.wait_for(reached(11), timeout=600)
    stopping = ray_job("stop", "first")
    job.wait_for(f"SIGTERM: {STOPPING}")
    release()
    stopping.expect(0, timeout=120)  # Well before RAY_JOB_STOP_WAIT_TIME_S.
    wait_until(lambda: job.process.poll() is not None)
    assert saved_steps()[-1] == 10 and "after step 3" in job.output and "after step 4" in job.output

    assert "after step 10" in submit("second").expect(0)
    assert_same_curve("run", unbroken)
    events = [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()]
    assert all("2 x 1 cpu ranks" in event["layout"] for event in events if event["event"] == "started")
