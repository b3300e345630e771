"""Makes up for the evaluation of a run's last step, where a stop has dropped it."""

import json
import subprocess
import sys
from dataclasses import replace

from entrypoint.launch.stopping import StopRequest
from entrypoint.sweep.rows import Row
from trainer.errors import TrainerError
from trainer.util import console


def evaluate_late(row: Row, stop: StopRequest) -> None:
    """Adds the scores to the run's record, unless a stop comes first. It needs torch, so a subprocess does it."""
    assert row.record
    member = row.member
    console.say(f"A stop has dropped the last evaluation of {member.name}. trainer eval now scores its checkpoint.")
    command = [sys.executable, "-P", "-m", "entrypoint", "eval", member.checkpoint_dir, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as evaluation:
        output = stop.run_unless_stopped(evaluation.communicate)
        evaluation.kill()
    if output is None or (evaluation.returncode and stop):  # A Ctrl-C reaches the subprocess too.
        return
    printed, errors = output
    if evaluation.returncode:
        raise TrainerError(f"trainer eval has failed on {member.name}. The same command tries again. {errors.strip()}")
    scores = json.loads(printed.splitlines()[-1])
    replace(row.record, late_evaluation=scores).write(member.checkpoint_dir)
