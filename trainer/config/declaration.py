"""How a config key is declared, and the properties that it can have. The keys themselves are in `schema`."""

from dataclasses import dataclass, field
from typing import Any, Literal

Property = Literal["shapes_graphs", "same_on_nodes", "data_identity", "used_by_eval", "in_stages", "path"]


@dataclass(frozen=True)
class PathUse:
    """How the job uses the path in a key. The config makes it absolute, and launch files mount it."""

    written: bool = False
    local: bool = False  # It cannot be on S3.
    or_name: bool = False  # It may also be a built-in name or a hub id, so it is a path only if it exists.
    words: tuple[str, ...] = ()  # Values that are not paths.


def key(
    default: Any,
    doc: str,
    *,
    shapes_graphs: bool = False,
    same_on_nodes: bool = True,
    data_identity: bool = False,
    used_by_eval: bool = False,
    in_stages: bool = False,
    path: PathUse | None = None,
    by_job: bool = False,
    **bounds: float,
) -> Any:
    """Declares a config key, with all that other code needs to know of it.

    shapes_graphs: A compile cache fits only the runs that have the same value.
    same_on_nodes: Nodes with different values refuse to start. A path may always differ.
    data_identity: It decides which tokens stand at a position, so a resume needs the same value.
    used_by_eval: `eval` and `generate` take it from the checkpoint.
    in_stages: An entry of `stages` may change it, so read it from the step's phase: `RunPlan.phase_at`.
    path: It names a file or a folder.
    by_job: Its default is `auto`, and the job decides the value. Until then, `default` stands in for it.
    bounds: `at_least`, `above`, `at_most` and `below`. Those of a list hold for each item.
    """
    properties = {
        "shapes_graphs": shapes_graphs,
        "same_on_nodes": same_on_nodes and not path,
        "data_identity": data_identity,
        "used_by_eval": used_by_eval,
        "in_stages": in_stages,
        "path": path,
        "by_job": by_job,
    }
    return field(default=default, metadata={"doc": doc, "bounds": bounds, **properties})
