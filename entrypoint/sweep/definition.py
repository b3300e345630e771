"""What a sweep consists of. Its file holds this beside the results, so that `status` needs no config."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from entrypoint.sweep.axes import Axis, Choice
from trainer.errors import InputError
from trainer.runs.folder import EVENTS, SWEEP, holds_a_sweep
from trainer.storage.folder import open_folder

TRAIN_LOSS = "train_loss"  # It stands in for a score where nothing is held out.


@dataclass(frozen=True)
class Member:
    """One run of a sweep."""

    name: str
    values: dict[str, Any]  # Of the varied keys.
    folder: str
    checkpoint_dir: str


@dataclass(frozen=True, kw_only=True)
class Sweep:
    folder: str
    checkpoint_dir: str | None  # The folder for all runs' checkpoints, unless each run has them in its own.
    arguments: list[str]  # Those of the command, without --vary.
    axes: list[Axis]
    metric: str  # A score's flat name, or TRAIN_LOSS.
    members: list[Member]

    @property
    def places(self) -> list[str]:
        """The folders that get the sweep's file. A checkpoint.dir elsewhere may be all that outlasts the job."""
        return [self.folder, self.checkpoint_dir] if self.checkpoint_dir else [self.folder]

    def describe_runs_left_out(self) -> str | None:
        """Names the runs that an earlier command, with other values, has left in the sweep's folder."""
        in_the_folder = {events.parent.name for events in Path(self.folder).glob(f"*/{EVENTS}")}
        left_out = in_the_folder - {member.name for member in self.members}
        if not left_out:
            return None
        return (
            f"The folder has further runs, which this comparison leaves out: {', '.join(sorted(left_out))}. "
            "To include a run, list its values in --vary."
        )


def read_sweep(url: str) -> Sweep | None:
    """Reads a sweep from its folder, which may have moved, or from its checkpoint.dir. Any other folder gives None."""
    files = open_folder(url)
    if not holds_a_sweep(files):
        return None
    try:
        return _from_json(json.loads(files.read(SWEEP) or b""), url)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{files.path_of(SWEEP)} is damaged. The sweep's command writes it again.") from error


def _from_json(content: dict[str, Any], url: str) -> Sweep:
    old_folder = content["folder"]
    folder = old_folder if url == content["checkpoint_dir"] else url

    def moved(path: str) -> str:
        return folder + path.removeprefix(old_folder) if path.startswith(f"{old_folder}/") else path

    members = [
        Member(run["name"], run["values"], moved(run["folder"]), moved(run["checkpoint_dir"]))
        for run in content["runs"]
    ]
    return Sweep(
        folder=folder,
        checkpoint_dir=content["checkpoint_dir"],
        arguments=content["arguments"],
        axes=[Axis(axis["key"], [Choice(**choice) for choice in axis["choices"]]) for axis in content["varied"]],
        metric=content["metric"],
        members=members,
    )
