"""What a format of token files must offer, so that training can read it in place."""

from typing import Protocol

import numpy as np

from trainer.formats.data_file import DataFile


class TokenPart(Protocol):
    """A stretch of a source's tokens, such as a Megatron file or a batch of Arrow rows.

    Positions count from the part's own first token.
    """

    @property
    def length(self) -> int:
        """The number of tokens."""

    @property
    def file(self) -> DataFile | None:
        """The file from which the ids are read, or None if they are held in memory. Parts may share a file."""

    @property
    def mask_file(self) -> DataFile | None:
        """The file from which the loss mask is read, if the mask has a file of its own."""

    @property
    def has_masks(self) -> bool:
        """Whether some tokens may not count in the loss."""

    @property
    def has_rows(self) -> bool:
        """Whether the tokens are stored in rows, which the tool that wrote them may have padded."""

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the ids from `start` to `stop`."""

    def counted(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each of these tokens counts in the loss."""

    def starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the positions from `start` to `stop` at which a document or a row begins."""

    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each example begins, and its length."""

    def use_version(self, file: DataFile) -> None:
        """Goes on with another version of `file` or `mask_file`. Any other file is ignored."""
