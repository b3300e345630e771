"""The real SageMaker SDK builds the request of the manual's example, and the entrypoint then runs that request."""

import contextlib
import json
import os
import re
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.command import ROOT, STOPPING, Started, held_at, reached, release
from tests.support.s3 import S3Server
from tests.support.sagemaker import write_tree
from tests.support.servers import CACHE, own_network, unavailable
from tests.support.small import assert_same_curve

pytestmark = pytest.mark.servers

[EXAMPLE] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sagemaker.md").read_text(), re.DOTALL)
NO_TELEMETRY = {"SchemaVersion": "1.0", "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}}}


@pytest.fixture
def aws(small_config):
    """moto's server, in a network that has nothing else, with the example's bucket and token files."""
    with own_network(), S3Server() as server:
        server.client.create_bucket(Bucket="my-bucket")
        for path in Path(small_config).parent.glob("train.*"):
            server.client.upload_file(str(path), "my-bucket", f"tokens/{path.name}")
        yield server


@contextlib.contextmanager
def sagemaker_api(requests):
    """Records each CreateTrainingJob, and answers it and DescribeTrainingJob. Gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.headers["X-Amz-Target"] == "SageMaker.CreateTrainingJob":
                requests.append(request)
            name = request["TrainingJobName"]
            arn = f"arn:aws:sagemaker:us-east-1:111122223333:training-job/{name}"
            answer = json.dumps({"TrainingJobName": name, "TrainingJobArn": arn}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def request_of(program, aws):
    python = CACHE / "sagemaker-sdk/bin/python"
    if not python.exists():
        unavailable("The SageMaker SDK is not installed. Run scripts/setup-servers.")
    Path("sdk.yaml").write_text(json.dumps(NO_TELEMETRY))
    requests = []
    with sagemaker_api(requests) as address:
        variables = aws.environment | {
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL_SAGEMAKER": address,
            "AWS_CONFIG_FILE": os.devnull,
            "SAGEMAKER_USER_CONFIG_OVERRIDE": str(Path("sdk.yaml").absolute()),
            "SAGEMAKER_VALIDATE_ROLE": "false",  # moto cannot simulate a role's policies.
        }
        Started(["-c", program], env=variables, program=[python]).expect(0)
    [request] = requests
    return request


def new_container(request, aws):
    """Lays out /opt/ml for the request, with nothing left of an earlier job. Returns the container's variables."""
    shutil.rmtree("ml", ignore_errors=True)
    channels = {channel["ChannelName"]: channel["DataSource"]["S3DataSource"] for channel in request["InputDataConfig"]}
    synced = "CheckpointConfig" in request
    variables = write_tree("ml", request["HyperParameters"], channels={name: [] for name in channels}, synced=synced)
    for name, source in channels.items():
        bucket, _, prefix = source["S3Uri"].removeprefix("s3://").partition("/")
        for item in aws.client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]:
            aws.client.download_file(bucket, item["Key"], f"ml/input/data/{name}/{item['Key'].removeprefix(prefix)}")
    return variables | aws.environment | {"LLAMA_TRAINER_IMAGE": "1"}


def what_doctor_says_of_lasting(variables):
    """Of the request's own recipe. This machine has no Trainium, so another check always fails."""
    output = Started(["doctor"], env=variables).expect(2)
    assert re.search(r"^ok +folders", output, re.MULTILINE), output
    return re.findall(r"^(\w+) +lasting +checkpoint.dir", output, re.MULTILINE)


def test_the_examples_run_continues_in_a_new_container(aws, small_config, unbroken):
    request = request_of(EXAMPLE, aws)
    assert request["StoppingCondition"]["MaxRuntimeInSeconds"] == 5 * 24 * 3600
    assert what_doctor_says_of_lasting(new_container(request, aws)) == []

    # A small model on the CPU takes the recipe's place. Its data and its checkpoint.dir are the request's.
    command = ["train", f"--config={small_config}", "precompile.cache=compile-cache"]
    job = Started(command, env=new_container(request, aws), faults=held_at(4))
    try:
        job.wait_for(reached(4)).process.send_signal(signal.SIGTERM)
        job.wait_for(STOPPING)
        release()
        assert "Saved s3://my-bucket/llama/checkpoints/step-00000003" in job.expect(75)
    finally:
        job.kill()
    assert "A new job with the same settings continues" in Path("ml/output/failure").read_text()

    assert "after step 3" in Started(command, env=new_container(request, aws)).expect(0)
    assert_same_curve("ml/output/data/small", unbroken)
    assert Path("ml/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("argument", "verdicts"),
    [("", ["fail"]), ('checkpoint_config=CheckpointConfig(s3_uri="s3://my-bucket/synced"),', [])],
    ids=["plain", "with a CheckpointConfig"],
)
def test_without_checkpoint_dir_a_long_job_needs_a_checkpoint_config(aws, argument, verdicts):
    program = re.sub(r'.*"checkpoint.dir".*\n', "", EXAMPLE).replace("ModelTrainer(", f"ModelTrainer({argument}")
    request = request_of(f"from sagemaker.core.training.configs import CheckpointConfig\n{program}", aws)
    assert what_doctor_says_of_lasting(new_container(request, aws)) == verdicts
