"""Python imports this at start where tests.support.command has put it on the path.

It plants faults in the ranks, and hands processes that would import torch over to the fork server.
"""

import gc
import json
import os
import sys
from pathlib import Path

FORKED = ("trainer.rank", "trainer.torchrun", "tests.neuron.trace")


def import_tests():
    """The checkout is on the path for this import alone, so that an installed trainer is the one under test."""
    sys.path.insert(0, str(Path(__file__).parents[3]))
    import tests  # noqa: F401

    del sys.path[0]


def plant_faults(module):
    if module == "trainer.rank" and "TEST_FAULTS" in os.environ:
        import_tests()
        gc.disable()  # As the rank does for these imports, which takes a third off them. It turns it on again.
        from tests.support import faults

        for name, arguments in json.loads(os.environ["TEST_FAULTS"]).items():
            getattr(faults, name)(**arguments)


module = next((argument for argument in sys.orig_argv[1:] if not argument.startswith("-")), None)
if module in FORKED and os.environ.get("TEST_FORK_SERVER"):
    import_tests()
    from tests.support.fork_server import hand_over

    hand_over(module)
plant_faults(module)
