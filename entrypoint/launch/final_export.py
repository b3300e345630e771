"""Exports a finished run's model to where the platform expects it."""

import subprocess
import sys

from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from trainer.config.schema import Config
from trainer.errors import Status, TrainerError
from trainer.tokens.generation import GENERATION_FILE
from trainer.tokens.tokenizer import MODEL_FILE, TOKENIZER_FILES
from trainer.util import console


def hand_over_model(config: Config, platform: Platform, *, stop: StopRequest) -> Status:
    """The export needs torch, so a subprocess does it."""
    if platform.model_dir is None or platform.node_rank or config.mode == "precompile":
        return Status.DONE
    for pattern in ("config.json", "model*.safetensors*", GENERATION_FILE, *TOKENIZER_FILES, MODEL_FILE):
        for stale in platform.model_dir.glob(pattern):
            stale.unlink()
    command = [sys.executable, "-P", "-m", "entrypoint", "export", config.checkpoint.dir, f"--out={platform.model_dir}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as export:
        output = stop.run(export.communicate)
        export.kill()
    if output is None:
        console.say("The run is saved, but a stop has cut its export short. The same command exports it.")
        return Status.STOPPED
    if export.returncode:
        raise TrainerError(f"The run is saved, but its export failed: {output[1].strip()}")
    return Status.DONE
