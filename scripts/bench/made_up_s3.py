"""A slow S3 server on loopback, whose bucket `bench` holds token files of any size. It makes them up as it is asked.

The folder `s3://bench/N` has N pairs of Megatron files, each with about 500 million tokens. All have the same index, of
documents whose lengths are log-normal. The server is a process of its own, so that it shares no interpreter.
"""

import asyncio
import contextlib
import email.utils
import io
import multiprocessing
import os
import random
import re
import socket
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from trainer.formats.megatron import write_index

LATENCY_S = 0.15
SLOW_LATENCY_S = 2.0
SLOW_SHARE = 0.01
VOCAB = 256
_TOKENS_IN_A_FILE = 500_000_000
_MEAN_DOCUMENT = 1000
_KEYS_IN_A_PAGE = 1000
_ID_TYPE = np.dtype("<i4")
_FIRST_UPLOAD = datetime(2026, 1, 1, tzinfo=UTC)


class _Server:
    def __init__(self, requests: Any) -> None:
        self._requests = requests
        self._chance = random.Random(0)
        weights = np.random.default_rng(0).lognormal(sigma=1.2, size=_TOKENS_IN_A_FILE // _MEAN_DOCUMENT)
        lengths = np.ceil(weights * _TOKENS_IN_A_FILE / weights.sum()).astype(np.int32)
        index = io.BytesIO()
        write_index(index, _ID_TYPE, lambda: [np.stack([lengths, np.ones_like(lengths)], axis=1)])
        self._index = index.getvalue()
        self._sizes = {"bin": int(lengths.sum()) * _ID_TYPE.itemsize, "idx": len(self._index)}

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._talk, sock=listener, backlog=1024)
        await server.serve_forever()

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                request = (await reader.readuntil(b"\r\n\r\n")).decode()
                self._requests.value += 1
                await asyncio.sleep(SLOW_LATENCY_S if self._chance.random() < SLOW_SHARE else LATENCY_S)
                status, body = self._answer(request)
                uploaded = email.utils.format_datetime(_uploaded(request.split()[1]), usegmt=True)
                head = [f"HTTP/1.1 {status} S3", 'ETag: "1"', f"Last-Modified: {uploaded}"]
                head.append(f"Content-Length: {len(body)}")
                writer.write("\r\n".join(head).encode() + b"\r\n\r\n" + body)
                await writer.drain()

    def _answer(self, request: str) -> tuple[int, bytes]:
        address = urlsplit(request.split()[1])
        query = dict(parse_qsl(address.query))
        if "list-type" in query:
            return 200, self._listing(query.get("prefix", ""), int(query.get("continuation-token", 0)))
        file = re.fullmatch(r"/bench/\d+/(\d+)\.(bin|idx)", address.path)
        wanted = re.search(r"Range: bytes=(\d+)-(\d+)", request)
        if not file or not wanted:
            return 404, b""
        start = int(wanted[1])
        stop = min(int(wanted[2]) + 1, self._sizes[file[2]])
        if file[2] == "idx":
            return 206, self._index[start:stop]
        positions = np.arange(start // _ID_TYPE.itemsize, -(-stop // _ID_TYPE.itemsize))
        ids = (positions * (2 * int(file[1]) + 1) + positions // 251) % VOCAB
        return 206, ids.astype(_ID_TYPE).tobytes()[: stop - start]

    def _listing(self, prefix: str, first: int) -> bytes:
        keys = 2 * int(prefix.strip("/"))
        items = []
        for number in range(first, min(first + _KEYS_IN_A_PAGE, keys)):
            suffix = "idx" if number % 2 else "bin"
            key = f"{prefix}{number // 2:05d}.{suffix}"
            version = f'<ETag>"1"</ETag><LastModified>{_uploaded(f"/bench/{key}").isoformat()}</LastModified>'
            items.append(f"<Contents><Key>{key}</Key><Size>{self._sizes[suffix]}</Size>{version}</Contents>")
        following = first + _KEYS_IN_A_PAGE
        if following < keys:
            items.append(f"<IsTruncated>true</IsTruncated><NextContinuationToken>{following}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode()


def _uploaded(path: str) -> datetime:
    """Gives each object a time of its own, as a real corpus has."""
    return _FIRST_UPLOAD + timedelta(seconds=zlib.crc32(path.encode()) % 10**6)


@contextlib.contextmanager
def serving() -> Iterator[Any]:
    """Starts the server, and points this process's AWS variables at it. Gives a count of requests, in `value`."""
    requests = multiprocessing.Value("q", lock=False)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        forking = multiprocessing.get_context("fork")
        process = forking.Process(target=lambda: asyncio.run(_Server(requests).serve(listener)), daemon=True)
        process.start()
        os.environ |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "bench",
            "AWS_SECRET_ACCESS_KEY": "bench",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        try:
            yield requests
        finally:
            process.kill()
