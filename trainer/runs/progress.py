"""How far a run has come. With the weights and Adam's moments, this is its whole state."""

from dataclasses import dataclass


@dataclass
class Progress:
    step: int = 0
    position: int = 0  # Samples taken from the data's order.
    tokens: int = 0
    updates: int = 0  # Steps that were not skipped, which is what Adam counts.

    def advance(self, samples: int, seq_len: int) -> None:
        """Counts one step. Whether it was an update is known only once its result has been read."""
        self.step += 1
        self.position += samples
        self.tokens += samples * seq_len
