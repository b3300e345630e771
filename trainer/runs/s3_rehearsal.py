"""The rehearsal on S3, which finds a missing right, or a server that lacks a part of S3's API.

Each function raises a RehearsalError for those, and an UnavailableError in an outage.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from trainer.runs.fence import OWNER, FencedError, S3Fence
from trainer.runs.rehearsal import STEP, Harm, RehearsalError, abandoned_scratch_names, new_scratch_name
from trainer.storage import s3
from trainer.storage.folder import S3Folder
from trainer.storage.s3_errors import ConditionError, UnavailableError

_FIRST_ATTEMPTS = 2  # So that an outage does not hold up the start here. The ranks wait for it.
_DATA_SUFFIXES = (".bin", ".arrow", ".mds", ".mds.zstd")
_WRONG_ETAG = f'"{"0" * 32}"'
_NEEDS_CONDITIONS = "Use a server that has conditional writes and deletes, such as S3 itself, or use a file system."


def rehearse_reading(source: S3Folder) -> None:
    """Lists a source of data and reads one byte of it. Whether it exists and is sound is for other checks to say."""
    bucket = replace(source.bucket, attempts=_FIRST_ATTEMPTS)
    with _trying("list files"):
        first_page = next(bucket.pages(source.prefix, recursive=True))
    keys = [item["Key"] for item in first_page.get("Contents", []) if item["Size"]]
    # The address may name a pair of Megatron files, by their prefix or by either file.
    pair_prefix = source.prefix.rstrip("/").removesuffix(".bin").removesuffix(".idx")
    keys.append(f"{pair_prefix}.bin")
    key = next(key for key in keys if key.endswith(_DATA_SUFFIXES))
    with _trying("read a file"), contextlib.suppress(FileNotFoundError):
        bucket.call("get_object", Key=key, Range="bytes=0-0")


def rehearse_files(folder: S3Folder) -> None:
    """Rehearses what a cache needs."""
    with _scratch_in(folder) as scratch:
        _rehearse_deleting(scratch)
        with _trying("write a file"):
            scratch.write("file", b"content")
        with _trying("read a file"):
            scratch.read("file")


def rehearse_run(folder: S3Folder) -> None:
    """Rehearses a run's lease, a save, a takeover and pruning."""
    with _scratch_in(folder) as scratch:
        # The first two write nothing. So a role that cannot delete is found before there is anything to leave behind.
        with _trying("write a file", advice=_NEEDS_CONDITIONS):
            _writes_on_condition(scratch, "absent", IfMatch=_WRONG_ETAG)
        _rehearse_deleting(scratch)

        owner = S3Fence(scratch, "first")
        successor = S3Fence(scratch, "second")
        with _trying("take the run's lease", advice=_NEEDS_CONDITIONS):
            owner.take(b"first", replacing=None)
        _rehearse_saving(owner)
        with _trying("renew the run's lease", Harm.UNSAFE, advice=_NEEDS_CONDITIONS):
            if not owner.renew(b"first, renewed"):
                raise ConditionError("the server has refused a write whose condition holds")
        with _trying("take the run over from another job"):
            owner_is_shut_out = _take_over_in_mid_upload(owner, successor)
        _rehearse_losing_a_race(scratch)
        _rehearse_pruning(successor)
        if not owner_is_shut_out:
            raise RehearsalError(
                "does not let this job abort unfinished uploads. So S3 bills those of a killed job, and a frozen job "
                "may still finish one. Allow s3:ListBucketMultipartUploads and s3:AbortMultipartUpload.",
                Harm.MINOR,
            )


def _rehearse_deleting(scratch: S3Folder) -> None:
    with _trying("delete a file", Harm.UNSAFE):
        scratch.delete("absent")


def _rehearse_saving(owner: S3Fence) -> None:
    step = owner.guard(owner.root.url) / STEP
    with _trying("save a checkpoint", advice=_NEEDS_CONDITIONS):
        step.write("config.yaml", b"content")
    with _trying("read a checkpoint"), step.open("config.yaml") as stream:
        stream.read()


def _take_over_in_mid_upload(owner: S3Fence, successor: S3Fence) -> bool:
    """Returns whether the takeover has aborted the owner's upload. If not, that is finished, so that none is left."""
    scratch = owner.root

    def take_over() -> None:
        was_listed = _lists_an_upload(scratch)
        successor.take(b"second", replacing=scratch.read(OWNER))
        if was_listed and not _lists_an_upload(scratch):
            raise owner.refusal()

    try:
        # The upload calls `confirm` once it has begun.
        with s3.Upload(scratch.bucket, f"{scratch.prefix}{STEP}/shard", confirm=take_over) as stream:
            stream.write(b"tiles")
    except FencedError:
        return True
    return False


def _lists_an_upload(scratch: S3Folder) -> bool:
    try:
        return any(scratch.bucket.uploads(scratch.prefix))
    except PermissionError:
        return False


def _rehearse_losing_a_race(scratch: S3Folder) -> None:
    """Writes the lease's record as a job would that has come too late. Some servers ignore a condition."""
    for condition in ({"IfNoneMatch": "*"}, {"IfMatch": _WRONG_ETAG}):
        with _trying("write a file", advice=_NEEDS_CONDITIONS):
            is_written = _writes_on_condition(scratch, OWNER, **condition)
        if is_written:
            text = "is on a server that ignores the condition of a write, so two jobs could both own the run."
            raise RehearsalError(f"{text} {_NEEDS_CONDITIONS}", Harm.UNSAFE)


def _rehearse_pruning(owner: S3Fence) -> None:
    step = owner.guard(owner.root.url) / STEP
    with _trying("remove a checkpoint", Harm.UNSAFE, advice=_NEEDS_CONDITIONS):
        step.delete_all(["config.yaml", "shard"])
        step.delete_if_empty()
        owner.drop()


def _writes_on_condition(scratch: S3Folder, name: str, **condition: str) -> bool:
    try:
        scratch.bucket.call("put_object", Key=scratch.prefix + name, Body=b"late", **condition)
    except (ConditionError, FileNotFoundError):
        return False
    return True


@contextlib.contextmanager
def _scratch_in(folder: S3Folder) -> Iterator[S3Folder]:
    impatient = S3Folder(folder.url)
    impatient.bucket = replace(folder.bucket, attempts=_FIRST_ATTEMPTS)
    with _trying("list files"):
        abandoned = abandoned_scratch_names(impatient)
    scratch = S3Folder(f"{folder}/{new_scratch_name()}")
    try:
        yield scratch
    finally:
        for url in (scratch.url, *(f"{folder}/{name}" for name in abandoned)):
            _remove(impatient.bucket, S3Folder(url).prefix)


def _remove(bucket: s3.Bucket, prefix: str) -> None:
    """Removes a scratch folder as far as it can. It uses the plainest requests, since others may have failed."""
    with contextlib.suppress(OSError):
        for upload in list(bucket.uploads(prefix)):
            bucket.call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
    with contextlib.suppress(OSError):
        keys = [item["Key"] for page in bucket.pages(prefix, recursive=True) for item in page.get("Contents", [])]
        for key in (*keys, f"{prefix}{STEP}/", prefix):  # Some servers keep a folder that has become empty.
            bucket.call("delete_object", Key=key)


@contextlib.contextmanager
def _trying(operation: str, harm: Harm = Harm.CANNOT_SAVE, advice: str = "") -> Iterator[None]:
    """`advice` is for an answer that is not about rights. Those name their fix themselves."""
    try:
        yield
    except UnavailableError:
        raise
    except OSError as error:
        text = f"does not let this job {operation}: {error}."
        if advice and not isinstance(error, PermissionError):
            text += f" {advice}"
        raise RehearsalError(text, harm) from error
