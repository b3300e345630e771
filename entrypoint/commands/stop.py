"""`trainer stop`: asks this host's trainers to save and stop, and waits for them."""

import argparse

from entrypoint.launch.stopping import stop_all
from trainer.errors import Status
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    count = stop_all(options.drain)
    console.say(f"Stopped {count} trainers." if count else "No trainer is running here.")
    return Status.DONE
