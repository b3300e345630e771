"""Explains a hang: which of a node's ranks to blame, and where their stacks are."""

import contextlib
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trainer.distributed.control import Heartbeat
from trainer.job import Job
from trainer.job.layout import Layout
from trainer.runs.folder import EVENTS
from trainer.runs.lease import read_owner
from trainer.storage.folder import LocalFolder

_SHOWN_FRAMES = 8


@dataclass(frozen=True)
class Timeout:
    """A limit on the time without progress, and the key that sets it."""

    key: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:g} s ({self.key})"


def report_hang(job: Job, limit: Timeout, heartbeats: Mapping[int, Heartbeat], stacks: Mapping[int, str]) -> str:
    """Writes all ranks' stacks to a file, and returns the message for the hang."""
    frozen = [rank for rank, text in stacks.items() if not text]
    suspects, why = hang_suspects(job.layout, heartbeats, frozen)
    report = Path(_report_folder(job), f"stacks-{time.strftime('%Y%m%d-%H%M%S')}-rank{min(stacks)}.txt")
    with contextlib.suppress(OSError):
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text("".join(f"Rank {rank}:\n{text or 'No answer.'}\n" for rank, text in stacks.items()))

    activity = heartbeats[suspects[0]].activity
    message = f"No progress for {limit} during {activity}. {why}. All stacks are in {report}."
    for rank in (*suspects, *stacks):
        if stacks[rank]:
            return f"{message}\nRank {rank}'s main thread:\n{_main_thread(stacks[rank])}"
    return message


def hang_suspects(layout: Layout, heartbeats: Mapping[int, Heartbeat], frozen: list[int]) -> tuple[list[int], str]:
    """Returns the ranks to look at first, and a sentence that says why. `frozen` have not answered a signal."""
    if frozen:
        return frozen, _sentence(frozen, "does not respond", "do not respond")
    ranks = sorted(heartbeats)
    behind = _ranks_behind(layout, heartbeats)
    if not behind and layout.pp > 1:
        return ranks, "Within each stage of the pipeline, this node's ranks wait at the same point"
    if not behind and len(ranks) < layout.world_size:
        return ranks, "All ranks of this node wait at the same point, perhaps for another node"
    suspects = behind or ranks
    return suspects, _sentence(suspects, "is furthest behind", "are furthest behind")


def _ranks_behind(layout: Layout, heartbeats: Mapping[int, Heartbeat]) -> list[int]:
    """Compares the ranks within each stage, since a pipeline's stages are at different points by design."""
    places = {rank: (heartbeat.training, heartbeat.beats) for rank, heartbeat in heartbeats.items()}
    ranks_by_stage: dict[int, list[int]] = {}
    for rank in sorted(places):
        stage = rank * layout.pp // layout.world_size
        ranks_by_stage.setdefault(stage, []).append(rank)
    behind: list[int] = []
    for ranks in ranks_by_stage.values():
        reached = [places[rank] for rank in ranks]
        if min(reached) < max(reached):
            behind += [rank for rank in ranks if places[rank] == min(reached)]
    return behind


def _sentence(ranks: list[int], of_one: str, of_several: str) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0]} {of_one}"
    return f"Ranks {', '.join(map(str, ranks))} {of_several}"


def _report_folder(job: Job) -> str:
    """Returns run.dir, unless that holds a run which this job does not own."""
    folder = LocalFolder(job.config.run.dir)
    with contextlib.suppress(OSError):
        owner = read_owner(folder)
        if owner and owner.get("job") == job.attempts.job_id:
            return folder.url
        if not owner and EVENTS not in folder.files():
            return folder.url
    return tempfile.gettempdir()


def _main_thread(stacks: str) -> str:
    """Returns the innermost frames of the main thread, which faulthandler writes last and under a heading."""
    last_thread = stacks.strip().split("\n\n")[-1]
    frames = last_thread.splitlines()[1:]
    return "\n".join(frames[:_SHOWN_FRAMES])
