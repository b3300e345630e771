"""Runs rendered scripts against programs that record their arguments."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.command import BIN

AWKWARD = """a b'c"$(touch ran)`touch ran`\\${x};#é: no"""
TEXT = AWKWARD.replace("\\", "")
TRN1 = ["--config", "llama3.1-8b-trn1", "--image", "image:1", "parallel.nodes=2"]
SAGEMAKER = ["--role", "arn:aws:iam::111122223333:role/r", "--s3", "s3://bucket/out"]

# For a fake program: adds the event of a save to ./run, as a rank does.
NOTE_A_SAVE = """print('{"time": 0, "event": "saved"}', file=open('run/events.jsonl', 'a'), flush=True); """


def fake_program(name, then=""):
    """Appends its arguments to NAME.calls, a JSON list for each call."""
    Path("bin").mkdir(exist_ok=True)
    record = f"import json, sys; print(json.dumps(sys.argv[1:]), file=open('{Path.cwd()}/{name}.calls', 'a'))"
    Path("bin", name).write_text(f"#!{BIN}/python\n{record}\n{then}")
    Path("bin", name).chmod(0o755)
    return lambda: [json.loads(line) for line in Path(f"{name}.calls").read_text().splitlines()]


def run_script(script, *arguments, **variables):
    Path("script").write_text(script)
    environment = os.environ | {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}", **variables}
    result = subprocess.run(["bash", "script", *arguments], env=environment, capture_output=True, text=True)
    assert not Path("ran").exists()
    return result
