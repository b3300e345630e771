"""Python imports this at start where tests.support.command has put it on the path. It plants faults in the ranks."""

import gc
import json
import os
import sys
from pathlib import Path

if sys.orig_argv[4:5] == ["trainer.rank"]:
    # The checkout is on the path for this import alone, so that an installed trainer is the one under test.
    sys.path.insert(0, str(Path(__file__).parents[3]))
    import tests  # noqa: F401

    del sys.path[0]
    gc.disable()  # As the rank does for these imports, which takes a third off them. It turns it on again.
    from tests.support import faults

    for name, arguments in json.loads(os.environ["TEST_FAULTS"]).items():
        getattr(faults, name)(**arguments)
