"""Which of a node's ranks to blame for a hang."""

from collections.abc import Mapping

from trainer.distributed.control import Heartbeat
from trainer.job.layout import Layout


def hang_suspects(layout: Layout, heartbeats: Mapping[int, Heartbeat], frozen: list[int]) -> tuple[list[int], str]:
    """Returns the ranks to look at first, and a sentence that says why. `frozen` have not answered a signal."""
    if frozen:
        return frozen, _sentence(frozen, "does not respond", "do not respond")
    places = {rank: (heartbeat.training, heartbeat.beats) for rank, heartbeat in sorted(heartbeats.items())}
    # A pipeline's stages are at different points by design, so only the ranks of one stage can be compared.
    stages: dict[int, list[int]] = {}
    for rank in places:
        stages.setdefault(rank * layout.pp // layout.world_size, []).append(rank)
    behind: list[int] = []
    for ranks in stages.values():
        reached = [places[rank] for rank in ranks]
        behind += [rank for rank in ranks if places[rank] == min(reached) < max(reached)]
    if not behind and layout.pp > 1:
        return list(places), "Within each stage of the pipeline, this node's ranks wait at the same point"
    if not behind and len(places) < layout.world_size:
        return list(places), "All ranks of this node wait at the same point, perhaps for another node"
    return behind or list(places), _sentence(behind or list(places), "is furthest behind", "are furthest behind")


def _sentence(ranks: list[int], of_one: str, of_several: str) -> str:
    return f"Rank {ranks[0]} {of_one}" if len(ranks) == 1 else f"Ranks {', '.join(map(str, ranks))} {of_several}"
