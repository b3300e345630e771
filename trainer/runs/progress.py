"""The counters of how far a run has come. A checkpoint's `Manifest` has these, and the rest of the run's state."""

from dataclasses import dataclass


@dataclass
class Progress:
    step: int = 0
    # Samples taken from the current mix. A resume goes by the manifest's segments, or by this where it has none.
    position: int = 0
    tokens: int = 0
    updates: int = 0  # Steps that were not skipped, which is what Adam counts.
    embedding_only_updates: int = 0  # Those of them in which all but the embedding and the head stood still.

    def advance(self, *, tokens: int, position: int) -> None:
        """Counts a step that has read so many tokens, and has left the data at this position.

        Whether the step was an update is known only once its result has been read.
        """
        self.step += 1
        self.tokens += tokens
        self.position = position
