"""Requests to S3, with retries, and its objects as streams. Every failure is an OSError."""

import collections
import contextlib
import functools
import io
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from trainer.errors import InputError
from trainer.storage import s3_errors
from trainer.storage.s3_errors import ConditionError, UnavailableError, UploadConflictError

ATTEMPTS = 10  # With their pauses, they outlast about 20 s of errors.
PART_BYTES = 2**24  # Of an upload.
_PARTS_IN_FLIGHT = 8
_PARTS_OF_ONE_SIZE = 1000  # S3 takes 10,000 parts, so their size doubles after this many.
_DELETIONS_PER_REQUEST = 1000
_DATES_KEPT = 2**10
_connecting = threading.Lock()


def max_attempts() -> int:
    return int(os.environ.get("AWS_MAX_ATTEMPTS") or ATTEMPTS)


@dataclass(frozen=True)
class Bucket:
    """Makes the requests to one bucket."""

    name: str
    attempts: int | None = None  # Default: `max_attempts`.

    def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        """Makes one of boto3's calls, and reads the answer's `Body`.

        The retries are not boto3's own, which draw on a quota that an outage empties, and which do not cover a body
        that breaks off.
        """
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_worth_repeating),
            stop=tenacity.stop_after_attempt(self.attempts or max_attempts()),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=10),
            reraise=True,
        )
        return retrying(self._call_once, operation, arguments)

    def pages(self, prefix: str, recursive: bool) -> Iterator[dict[str, Any]]:
        """Yields the pages of a folder's listing."""
        arguments = {"Prefix": prefix}
        if not recursive:
            arguments["Delimiter"] = "/"
        while True:
            page = self.call("list_objects_v2", **arguments)
            yield page
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def uploads(self, prefix: str) -> Iterator[dict[str, Any]]:
        """Yields the unfinished uploads in a folder. A directory bucket takes only a prefix that ends in a slash."""
        arguments = {"Prefix": prefix}
        while True:
            page = self.call("list_multipart_uploads", **arguments)
            yield from page.get("Uploads", [])
            if not page.get("IsTruncated"):
                return
            arguments = {"Prefix": prefix, "KeyMarker": page["NextKeyMarker"]}
            if page.get("NextUploadIdMarker"):  # A directory bucket has no such marker.
                arguments["UploadIdMarker"] = page["NextUploadIdMarker"]

    def delete(self, objects: list[dict[str, str]]) -> None:
        """Deletes objects by `Key`, a thousand to a request. One that has another `ETag` than is given stays."""
        # S3 lists an ETag in quotes. AWS's example of this request has none, and it has refused them as MalformedXML.
        unquoted = [item | {"ETag": item["ETag"].strip('"')} if "ETag" in item else item for item in objects]
        for first in range(0, len(unquoted), _DELETIONS_PER_REQUEST):
            batch = unquoted[first : first + _DELETIONS_PER_REQUEST]
            self.call("delete_objects", Delete={"Objects": batch, "Quiet": True})

    def _call_once(self, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
        from botocore import UNSIGNED, exceptions
        from urllib3.exceptions import HTTPError

        place = f"s3://{self.name}/{arguments.get('Key') or arguments.get('Prefix', '')}"
        try:
            with _connecting:
                client = _client(_aws_variables())
            answer = getattr(client, operation)(Bucket=self.name, **arguments)
            for failure in answer.get("Errors", []):  # A deletion of many answers 200 although some have failed.
                if failure["Code"] != "NoSuchKey":
                    raise s3_errors.of_failed_deletion(failure, self.name)
            if "Body" in answer:
                return answer | {"Body": answer["Body"].read()}
            return answer
        except exceptions.ClientError as error:
            if error.response["Error"].get("Code") in s3_errors.EXPIRED:
                _client.cache_clear()  # boto3 reads a file of keys only once, and it may hold new ones by now.
            ours = s3_errors.of_answer(error.response, error.operation_name, self.name, place)
            if isinstance(ours, PermissionError) and client.meta.config.signature_version is UNSIGNED:
                _client.cache_clear()  # A busy metadata service may have withheld the credentials.
                raise s3_errors.of_missing_credentials(place) from error
            raise ours from error
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            exceptions.CredentialRetrievalError,
            HTTPError,
        ) as error:
            raise s3_errors.of_no_answer(error, self.name, place) from error
        except (exceptions.ParamValidationError, ValueError) as error:
            raise InputError(f"{place} cannot be asked for: {' '.join(str(error).split())}") from error
        except exceptions.BotoCoreError as error:
            raise OSError(f"{place} cannot be used: {error}") from error
        except RuntimeError as error:
            if "credentials are still expired" not in str(error):  # botocore 1.45 has no class for this error.
                raise
            raise s3_errors.of_expired_keys(place) from error


def _is_worth_repeating(error: BaseException) -> bool:
    return isinstance(error, UnavailableError) and not isinstance(error, UploadConflictError)


def _aws_variables() -> tuple[tuple[str, str], ...]:
    names = sorted(name for name in os.environ if name.startswith("AWS_"))
    return tuple((name, os.environ[name]) for name in names)


@functools.cache
def _client(_variables: tuple[tuple[str, str], ...]) -> Any:
    """Makes the client for these AWS_ variables."""
    import boto3  # Slow to import, and most runs never need it.
    import botocore.session
    from botocore.config import Config
    from botocore.utils import parse_timestamp

    core = botocore.session.get_session()
    # All ranks of a node ask its metadata service for credentials at once, and it turns some away.
    configured_attempts = core.get_config_variable("metadata_service_num_attempts")
    core.set_config_variable("metadata_service_num_attempts", max(3, configured_attempts))
    # botocore's own parser of dates takes a tenth of a small request's time. This one parses each date once.
    parsers = core.get_component("response_parser_factory")
    parsers.set_parser_defaults(timestamp_parser=functools.lru_cache(_DATES_KEPT)(parse_timestamp))
    session = boto3.Session(botocore_session=core, region_name=os.environ.get("AWS_REGION"))
    settings = Config(
        connect_timeout=10,
        read_timeout=60,
        retries={"total_max_attempts": 1},
        max_pool_connections=256,
        signature_version=None if session.get_credentials() else botocore.UNSIGNED,  # Public buckets need none.
    )
    return session.client("s3", session.region_name or "us-east-1", config=settings)


class Download(io.RawIOBase):
    """An object as a stream that can seek. Each read is a request, and fails if the object has been replaced."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        head = bucket.call("head_object", Key=key)
        self._get = functools.partial(bucket.call, "get_object", Key=key, IfMatch=head["ETag"])
        self._size = head["ContentLength"]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._next(self._size)

    def _next(self, count: int) -> bytes:
        start = self._position
        stop = min(start + count, self._size)
        content = self._get(Range=f"bytes={start}-{stop - 1}")["Body"] if start < stop else b""
        self._position += len(content)
        return content


class Upload(io.RawIOBase):
    """A stream that becomes an object when its `with` block ends. It sends a few parts at once, and holds no more.

    With `confirm`, the upload is fenced: it calls that after it has begun, and cannot finish once someone has aborted
    it. It then replaces no object, or only the one whose ETag is `replacing`.
    """

    def __init__(
        self, bucket: Bucket, key: str, confirm: Callable[[], None] | None = None, replacing: str | None = None
    ) -> None:
        self._call = functools.partial(bucket.call, Key=key)
        self._confirm = confirm
        self._condition = {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
        self._pending = bytearray()
        self._id: str | None = None
        self._mark = {"upload": uuid.uuid4().hex}
        self._parts: list[dict[str, Any]] = []
        self._sending: collections.deque[Future[dict[str, Any]]] = collections.deque()
        self._senders = ThreadPoolExecutor(_PARTS_IN_FLIGHT, "upload")

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pending += data
        while len(self._pending) > self._part_bytes():
            size = self._part_bytes()
            self._send(self._pending[:size])
            del self._pending[:size]
        return len(data)

    def __exit__(self, kind: Any, *_: Any) -> None:
        try:
            if kind is None:
                self._finish()
        finally:
            self._senders.shutdown(cancel_futures=True)
            if self._id:  # S3 bills the parts of an upload until it is aborted.
                with contextlib.suppress(OSError):
                    self._call("abort_multipart_upload", UploadId=self._id)

    def _part_bytes(self) -> int:
        doublings = len(self._parts) // _PARTS_OF_ONE_SIZE
        return PART_BYTES * 2**doublings

    def _send(self, content: bytearray) -> None:
        if not self._id:
            self._id = self._call("create_multipart_upload", Metadata=self._mark)["UploadId"]
            if self._confirm:
                self._confirm()
        self._collect(leave=_PARTS_IN_FLIGHT - 1)
        number = len(self._parts) + len(self._sending) + 1
        sending = self._senders.submit(self._call, "upload_part", UploadId=self._id, PartNumber=number, Body=content)
        self._sending.append(sending)

    def _collect(self, leave: int) -> None:
        """Waits for the oldest parts, until no more than `leave` are being sent."""
        while len(self._sending) > leave:
            answer = self._sending.popleft().result()
            self._parts.append({"PartNumber": len(self._parts) + 1, "ETag": answer["ETag"]})

    def _finish(self) -> None:
        if not (self._id or self._confirm):
            self._call("put_object", Body=self._pending)
            return
        self._send(self._pending)
        self._collect(leave=0)
        condition = self._condition if self._confirm else {}
        try:
            self._call(
                "complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self._parts}, **condition
            )
        except (FileNotFoundError, ConditionError):
            # A retry meets these errors too, where the first try succeeded and only its answer was lost.
            if self._call("head_object")["Metadata"] != self._mark:
                raise
        self._id = None
