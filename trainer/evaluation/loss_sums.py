"""Adds up the tokens' losses on the host, in numbered slots: one for each request, or for each part of a source."""

import numpy as np

from trainer.model.ops import IGNORED


class LossSums:
    def __init__(self, slots: int, text_sizes: np.ndarray | None = None) -> None:
        """`text_sizes` has each token's bytes of text. Without it, no bytes are counted."""
        self.text_sizes = text_sizes
        self.values = np.zeros((3, slots))  # One array, so that the ranks add theirs up in one exchange.
        self.losses, self.tokens, self.text_bytes = self.values

    def add(self, losses: np.ndarray, labels: np.ndarray, slots: np.ndarray) -> None:
        """Takes three arrays of one shape, and adds each counted label to its slot."""
        is_counted = labels != IGNORED
        counted_slots = slots[is_counted]
        np.add.at(self.losses, counted_slots, losses[is_counted].astype(np.float64))
        np.add.at(self.tokens, counted_slots, 1)
        if self.text_sizes is not None:
            np.add.at(self.text_bytes, counted_slots, self.text_sizes.take(labels[is_counted], mode="clip"))
