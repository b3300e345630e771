"""Exports a finished run's model to where the platform expects it."""

import atexit
import subprocess
import sys
from pathlib import Path

from entrypoint.checks.lasting import why_ephemeral
from entrypoint.launch.peer_monitor import PeerMonitor
from entrypoint.launch.peers import Peers
from entrypoint.launch.stopping import StopRequest
from entrypoint.platforms.base import Platform
from trainer.checkpoint.locate import newest_manifest
from trainer.checkpoint.lora_record import BaseRecord
from trainer.config.schema import Config
from trainer.errors import Status, TrainerError
from trainer.tokens.generation import GENERATION_FILE
from trainer.tokens.tokenizer import MODEL_FILE, TOKENIZER_FILES
from trainer.tools.model_card import MODEL_CARD
from trainer.util import console

_MEETING_S = 60  # The nodes have just ended their training together.
_POLL_S = 0.25


def hand_over_model(config: Config, platform: Platform, *, stop: StopRequest) -> Status:
    """Node 0 exports, and the others wait for it. The SDK's local mode ends all containers once one has exited."""
    if platform.model_dir is None or config.mode == "precompile":
        return Status.DONE
    peer_monitor = _meet(config, platform, stop)
    if platform.node_rank:
        while peer_monitor.is_open and not stop:
            stop.sleep(_POLL_S)
            peer_monitor.news()
        return Status.DONE  # Node 0's own status says whether there is a model.
    # After a failure, the others wait until this process ends. By then it has printed and recorded the cause.
    atexit.register(peer_monitor.close)
    status = _export(config, platform, platform.model_dir, stop)
    if status == Status.DONE:
        peer_monitor.close(status)
    return status


def _meet(config: Config, platform: Platform, stop: StopRequest) -> PeerMonitor:
    """Returns the nodes' connections, which end when node 0 does. There are none if the nodes could not meet."""
    try:
        peers = Peers(config, platform, stop)
        peers.share("ready for the export", _MEETING_S)
    except (TrainerError, OSError) as error:
        console.warn(f"Node 0 exports the model, but the other nodes do not wait for it. {error}")
        return PeerMonitor()
    return peers.peer_monitor


def _export(config: Config, platform: Platform, out: Path, stop: StopRequest) -> Status:
    """Replaces the model in `out`. The export needs torch, so a subprocess does it."""
    for pattern in ("config.json", "model*.safetensors*", MODEL_CARD, GENERATION_FILE, *TOKENIZER_FILES, MODEL_FILE):
        for stale in out.glob(pattern):
            stale.unlink()
    command = [sys.executable, "-P", "-m", "entrypoint", "export", config.checkpoint.dir, f"--out={out}"]
    command += _base_flag(config)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as export:
        output = stop.run_unless_stopped(export.communicate)
        export.kill()

    what_is_left = "The run is saved, and the same command exports it."
    if why_ephemeral(config.checkpoint.dir, platform):
        what_is_left = "The run's checkpoints are lost with this container."
    if output is None:
        console.say(f"A stop has cut the export short. {what_is_left}")
        return Status.STOPPED
    _, errors = output
    if export.returncode:
        raise TrainerError(f"The export has failed. {what_is_left} The cause: {errors.strip()}")
    sys.stderr.write(errors)  # Its warnings.
    return Status.DONE


def _base_flag(config: Config) -> list[str]:
    """Names a LoRA run's base where the run's own copy is gone, as in a new container that unpacks it elsewhere."""
    manifest = newest_manifest(config) if config.lora.rank else None
    if not (manifest and manifest.base) or BaseRecord.of(manifest).find():
        return []
    return [f"--base={config.model.init_from}"]
