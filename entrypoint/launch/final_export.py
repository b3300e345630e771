"""Exports a finished run's model to where the platform expects it."""

import subprocess
import sys

from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from trainer.checkpoint.locate import newest_manifest
from trainer.checkpoint.lora_record import BaseRecord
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
    command += _base_flag(config)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as export:
        output = stop.run(export.communicate)
        export.kill()
    if output is None:
        console.say("The run is saved, but a stop has cut its export short. The same command exports it.")
        return Status.STOPPED
    if export.returncode:
        raise TrainerError(f"The run is saved, but its export failed: {output[1].strip()}")
    sys.stderr.write(output[1])  # Its warnings.
    return Status.DONE


def _base_flag(config: Config) -> list[str]:
    """Names a LoRA run's base where the run's own copy is gone, as in a new container that unpacks it elsewhere."""
    manifest = newest_manifest(config) if config.lora.rank else None
    if not (manifest and manifest.base) or BaseRecord.of(manifest).find():
        return []
    return [f"--base={config.model.init_from}"]
