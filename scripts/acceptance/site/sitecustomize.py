"""Python imports this at start where the acceptance script has put it on the path. It plants probes in the ranks."""

import json
import os
import sys
from pathlib import Path

if "trainer.rank" in sys.orig_argv[:5]:
    job = json.loads(Path(sys.orig_argv[-1], "job.json").read_text())
    if job["layout"]["device"] == "neuron":
        import trainer.backends.neuron.backend  # noqa: F401  First, as in any other rank.
    from acceptance import probes

    for name, arguments in json.loads(os.environ["ACCEPT_PROBES"]).items():
        getattr(probes, name)(**arguments)
