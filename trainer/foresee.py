"""The main program of a short process that decides `lora.also_train=auto` for `plan` and for precompiling.

That takes a look at the weights, and so torch, which the entrypoint does not import. It reads a job from its input, and
prints the value as JSON.
"""

import json
import sys

from trainer.checkpoint.origin import Reader, open_origin
from trainer.checkpoint.resume import FoundStart
from trainer.data.local_copies import make_local_copies
from trainer.data.opened import OpenSources
from trainer.data.run_data import RunData
from trainer.errors import TrainerError
from trainer.job import Job
from trainer.loop.also_train import choose_also_train
from trainer.loop.model_files import model_files
from trainer.storage import hub
from trainer.util import console


def _also_train(job: Job) -> tuple[str, ...]:
    config = job.config
    data = RunData.open(config, job.shape.vocab_size, OpenSources(make_local_copies(config)))
    reader = Reader("model.init_from", hub_cache=hub.cache_in(config.data.cache))
    origin = open_origin(str(config.model.init_from), job.shape, reader)
    files = model_files(job, data, FoundStart(), origin)
    return choose_also_train(job, origin, files, data.training)


if __name__ == "__main__":
    console.set_muted(True)
    try:
        print(json.dumps(_also_train(Job.from_json(sys.stdin.read()))))
    except (TrainerError, OSError) as error:
        sys.exit(str(error))
