"""What a LoRA checkpoint's manifest says of the frozen weights, and where they are now."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.manifest import MANIFEST, Manifest
from trainer.checkpoint.upgrade import upgraded_base
from trainer.model.peft_files import WEIGHTS_FILE
from trainer.model.weight_files import holds_model
from trainer.storage import hub
from trainer.storage.folder import open_folder


def holds_weights(folder: str) -> bool:
    """A config alone does not count, since a hub cache has that of any model whose shape was read."""
    return bool(open_folder(folder).files().keys() & {WEIGHTS_FILE, MANIFEST}) or holds_model(Path(folder))


@dataclass(frozen=True)
class BaseRecord:
    """A manifest's `base`, with types."""

    checksum: str
    folder: str  # Where the run last read the weights.
    name: str  # What the user or an adapter called them, such as a hub id.
    merged_adapters: int  # How many earlier adapters are merged into them.

    @classmethod
    def of(cls, manifest: Manifest) -> "BaseRecord":
        stored = upgraded_base(manifest)
        return cls(stored["checksum"], stored["folder"], stored["name"], int(stored["merged_adapters"]))

    def for_manifest(self) -> dict[str, str]:
        return {key: str(value) for key, value in vars(self).items()}

    def find(self, is_there: Callable[[str], bool] = holds_weights) -> str | None:
        """Returns where the weights still are. Their folder comes first, because it needs no hub."""
        for place in (self.folder, self.name):
            if is_there(place) or hub.is_hub_id(place):
                return place
        return None
