"""Several containers on a private network, each with its own address. One is stopped or killed in every test."""

import json
import secrets
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests.container.engine import mounts, variables
from tests.support.command import ROOT, STOPPING, fault_variables, held_at, reached, release, trainer, wait_until
from tests.support.sagemaker import small_job, write_tree
from tests.support.small import assert_same_curve, saved_steps

pytestmark = [pytest.mark.container, pytest.mark.timeout(2400)]


@pytest.fixture
def shared(small_config, tmp_path):
    return [*mounts(Path(small_config).parent, tmp_path, ROOT / "tests"), "--env=OMP_NUM_THREADS=1"]


def test_torchrun_goes_on_when_a_killed_container_is_replaced(engine, shared, small_config, unbroken, tmp_path):
    network = engine.network("first", "second")

    def node(rank):
        place = {"NNODES": 2, "NODE_RANK": rank, "MASTER_ADDR": "first"} | fault_variables(held_at(6))
        options = [*list(network.values())[rank], *shared, *variables(place)]
        return engine.run(options, "--config", small_config, f"run.dir={tmp_path}/run", "run.max_restarts=1")

    first, second = node(0), node(1)
    first.wait_for(lambda: reached(6)() and saved_steps())
    engine("kill", second.container).expect(0)
    second.process.wait()
    engine("rm", second.container).expect(0)
    release()
    replacement = node(1)
    assert "after step 4" in first.expect(0)
    replacement.expect(0)
    assert_same_curve("run", unbroken)


def test_sagemaker_resumes_after_a_stop_and_leaves_a_model(engine, shared, small_config, unbroken, tmp_path):
    hosts, channels = ["algo-1", "algo-2"], small_job(small_config)
    network = engine.network(*hosts)
    for host in hosts:
        write_tree(host, {"checkpoint.dir": f'"{tmp_path}/fsx"'}, hosts, host, channels)

    def job():
        common = [*shared, "--hostname=aws", *variables(fault_variables(held_at(4)))]
        return [engine.run([*network[host], *common, f"--volume={tmp_path / host}:/opt/ml"], "train") for host in hosts]

    nodes = job()
    nodes[0].wait_for(reached(4))
    engine("kill", "--signal=TERM", nodes[1].container).expect(0)
    nodes[1].wait_for(STOPPING)
    release()
    for node in nodes:
        node.expect(75)
        engine("rm", node.container).expect(0)
    assert saved_steps("fsx") == [3] and not list(Path("algo-1/model").iterdir())
    for node in job():
        node.expect(0)
    assert_same_curve("algo-1/output/data/job", unbroken)
    assert not any(AutoModelForCausalLM.from_pretrained("algo-1/model", output_loading_info=True)[1].values())
    assert not list(Path("algo-2/model").iterdir())


def test_a_ray_job_outlives_a_drained_pod_a_killed_one_and_its_own_stop(
    engine, shared, small_config, unbroken, tmp_path
):
    network = engine.network("head", "a", "b", "c", "d")
    Path("ray_bootstrap_config.yaml").write_text("{}")  # In its home, this keeps the head from probing for a cloud.
    save_s = {3: 40, 10: 8}  # Longer than torchrun's 30 s after a signal, and than Ray's own 3 s for a job's stop.
    environment = fault_variables(held_at(4, 6, 11) | {"slow_commit": {"by_step": save_s}}) | {
        "HOME": tmp_path,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_JOB_STOP_WAIT_TIME_S": 300,
        "RAY_worker_niceness": 0,
    }

    def pod(host, parameters):
        """As KubeRay starts it, past the entrypoint."""
        options = [*network[host], *shared, *variables(environment), "--shm-size=512m", "--entrypoint=/bin/bash"]
        common = (
            "--block --dashboard-agent-listen-port=52365 --metrics-export-port=8080 --object-store-memory=100000000"
        )
        command = f"ulimit -n ${{RAY_START_ULIMIT_OPEN_FILES:-65536}}; ray start {parameters} {common}"
        return engine.run(options, "-c", "--", command).wait_for("Ray runtime started")

    def worker(host):
        return pod(host, "--address=head:6379 --num-cpus=1").container

    def ray_job(action, *arguments):
        return engine("exec", head, "ray", "job", action, "--address=http://127.0.0.1:8265", *arguments)

    def submit(name):
        settings = [f"run.dir={tmp_path}/run", "parallel.nodes=2", "run.max_restarts=3"]
        command = ["exec", "trainer", "--config", small_config, *settings]  # As in the rendered RayJob.
        return ray_job("submit", f"--submission-id={name}", "--", *command)

    head = pod("head", "--head --dashboard-host=0.0.0.0 --num-cpus=0").container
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
    stopping.expect(0)
    wait_until(lambda: job.process.poll() is not None)
    assert saved_steps()[-1] == 10 and "after step 3" in job.output and "after step 4" in job.output

    assert "after step 10" in submit("second").expect(0)
    assert_same_curve("run", unbroken)
    events = [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()]
    assert all("2 x 1 cpu ranks" in event["layout"] for event in events if event["event"] == "started")
