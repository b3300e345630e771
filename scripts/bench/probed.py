"""Runs the product's own torchrun mode with a benchmark's file as the ranks' main, so that it can place its probes."""

import sys
import tempfile


def launch(script: list[str], settings: list[str]) -> int:
    """Trains with `script` as each rank's main. It gets the node's folder as its last argument."""
    from entrypoint import cli
    from entrypoint.launch import supervisor

    product_command = supervisor.command
    # In place of `-P -u -m trainer.rank FOLDER`.
    supervisor.command = lambda *arguments: [*product_command(*arguments)[:-5], "-u", *script, arguments[-1]]
    with tempfile.TemporaryDirectory() as scratch:
        return cli.main([*settings, f"run.dir={scratch}/run"])


def run_rank() -> None:
    from trainer import rank

    sys.argv[1:] = sys.argv[-1:]
    rank.main()
