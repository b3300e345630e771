"""Foresees whether a new LoRA run will also train the embedding and the head. That changes its memory and graphs."""

import json
import os
import subprocess
import sys
from dataclasses import replace

from trainer.checkpoint.start_point import StartPoint
from trainer.config.phases import ALSO_TRAIN, sources_of
from trainer.config.schema import LORA_ALSO_TRAIN
from trainer.data.local_copies import is_gone, is_on_a_disk
from trainer.job import Job
from trainer.plan.defaults import with_default_also_train
from trainer.storage import hub
from trainer.storage.paths import expand_home

UNKNOWN_ALSO_TRAIN = (
    "If the data has tokens that the base model never learnt, LoRA will also train the embedding and the head. "
    f"Set {ALSO_TRAIN} to count on that, or to rule it out."
)


def with_foreseen_also_train(job: Job, point: StartPoint, may_download: bool) -> Job:
    """Decides the key as the ranks will. It stays `auto` where the weights or the data are out of reach."""
    config = with_default_also_train(job.config, point)
    if ALSO_TRAIN in config.undecided:
        chosen = LORA_ALSO_TRAIN if job.has_grown else _ask_the_weights(job, may_download)
        if chosen is not None:
            config = config.updated({ALSO_TRAIN: chosen})
    return replace(job, config=config)


def _ask_the_weights(job: Job, may_download: bool) -> tuple[str, ...] | None:
    config = job.config
    if not config.data.path or not (may_download or _is_here(job)):
        return None
    environment = os.environ if may_download else os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", "-m", "trainer.foresee"]
    result = subprocess.run(command, input=job.to_json(), env=environment, capture_output=True, text=True)
    return None if result.returncode else tuple(json.loads(result.stdout))


def _is_here(job: Job) -> bool:
    """Whether the data and the weights may both be on this machine."""
    name = str(job.config.model.init_from)
    has_data = all(is_on_a_disk(path) and not is_gone(path) for path in sources_of(job.config))
    return has_data and (hub.is_hub_id(name) or expand_home(name).exists())
