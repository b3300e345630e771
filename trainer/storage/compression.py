"""Unpacks gzip, bzip2, xz and zstd as a stream, and reports damage wherever in the file it lies."""

import bz2
import io
import lzma
import os
from typing import IO, Any

_BLOCK_BYTES = 2**16
_XZ_PADDING_UNIT = 4


def open_unpacked(stored: IO[bytes], kind: Any) -> Any:
    """Opens a compressed file's content. A checksum follows its data, so only a read to the end proves the file."""
    if kind in ("bz2", "xz"):
        return io.BufferedReader(_Streams(stored, kind), _BLOCK_BYTES)

    from xopen import xopen  # Only `prepare` needs it.

    return xopen(stored, "rb", threads=0, format=kind)


def read_to_end(stream: IO[bytes]) -> None:
    while stream.read(_BLOCK_BYTES):
        pass


def read_at_most(stream: IO[bytes], limit: int) -> bytes:
    """Reads in blocks, because a single read would allocate the whole limit, however little the stream holds."""
    content = io.BytesIO()
    while content.tell() < limit:
        block = stream.read(min(limit - content.tell(), 16 * _BLOCK_BYTES))
        if not block:
            break
        content.write(block)
    return content.getvalue()


class _Streams(io.RawIOBase):
    """The content of a bzip2 or xz file, which may hold several streams in a row, as parallel packers write it.

    Python's own BZ2File and LZMAFile take a later stream that begins with damage for the end of the file.
    """

    def __init__(self, stored: IO[bytes], kind: str) -> None:
        self._stored = stored
        self._kind = kind
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Parquet is read from its end. A move backwards unpacks the file from its beginning again."""
        if whence == os.SEEK_END:
            while self._next(_BLOCK_BYTES):
                pass
        target = offset if whence == os.SEEK_SET else self._position + offset
        if target < self._position:
            self._rewind()
        while self._next(min(target - self._position, _BLOCK_BYTES)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _rewind(self) -> None:
        self._stored.seek(0)
        self._position = 0
        self._at_end = False
        self._decompressor = self._new_decompressor()

    def _new_decompressor(self) -> bz2.BZ2Decompressor | lzma.LZMADecompressor:
        return bz2.BZ2Decompressor() if self._kind == "bz2" else lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def _next(self, limit: int) -> bytes:
        """Returns up to `limit` more bytes of the content, and none only at its end."""
        content = b""
        while limit > 0 and not content and not self._at_end:
            packed = self._next_input()
            if not self._at_end:
                content = self._decompressor.decompress(packed, limit)
        self._position += len(content)
        return content

    def _next_input(self) -> bytes:
        if self._decompressor.eof:
            packed = self._after_padding(self._decompressor.unused_data)
            self._at_end = not packed
            self._decompressor = self._new_decompressor()
            return packed
        if not self._decompressor.needs_input:
            return b""
        packed = self._stored.read(_BLOCK_BYTES)
        if not packed:
            raise EOFError("Compressed file ended before the end-of-stream marker was reached")
        return packed

    def _after_padding(self, unused: bytes) -> bytes:
        """Passes over the zeros after a stream, and returns the first bytes of the next stream, if there is one."""
        zeros = 0
        block = unused or self._stored.read(_BLOCK_BYTES)
        while block and not block.strip(b"\0"):
            zeros += len(block)
            block = self._stored.read(_BLOCK_BYTES)
        following = block.lstrip(b"\0")
        zeros += len(block) - len(following)
        # Only xz allows zeros between two streams. Other zeros stand where data has been lost.
        is_padding = self._kind == "xz" and zeros % _XZ_PADDING_UNIT == 0
        if following and zeros and not is_padding:
            raise OSError(f"it is damaged: {zeros:,} zero bytes stand where a compressed stream should begin")
        return following
