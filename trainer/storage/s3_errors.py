"""Turns S3's refusals into errors that name the request, the likely cause and the fix."""

import errno
import os
from typing import Any

from trainer.errors import InputError

BUSY = ("SlowDown", "RequestTimeout", "InternalError", "BadDigest", "ConditionalRequestConflict")
EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
USE_A_ROLE = "Unset the keys and use a role, such as the instance's or the pod's. A role's keys are renewed"
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken")
_RIGHTS = {
    "ListObjectsV2": "s3:ListBucket",
    "GetObject": "s3:GetObject",
    "HeadObject": "s3:GetObject",
    "PutObject": "s3:PutObject",
    "CreateMultipartUpload": "s3:PutObject",
    "UploadPart": "s3:PutObject",
    "CompleteMultipartUpload": "s3:PutObject",
    "DeleteObject": "s3:DeleteObject",
    "DeleteObjects": "s3:DeleteObject",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
}


class UnavailableError(OSError):
    """S3 did not answer, or asked for patience."""


class UploadConflictError(UnavailableError):
    """Another request has crossed the completion of an upload. S3 will accept only a new upload."""


class NoCredentialsError(UnavailableError):
    """S3 wants credentials, and none were found. A metadata service that is busy may yet supply them."""


class ConditionError(OSError):
    """The object is not as a conditional request demanded."""


def is_directory_bucket(name: str) -> bool:
    return name.endswith("--x-s3")


def has_temporary_keys() -> bool:
    """Whether the keys come from variables, and expire. Nothing can renew those inside a running process."""
    return bool(os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SESSION_TOKEN"))


def of_answer(answer: dict[str, Any], request: str, bucket: str, place: str) -> Exception:
    """Returns the error for S3's answer to a request, which is named as in S3's API: PutObject, for example."""
    status = answer["ResponseMetadata"].get("HTTPStatusCode", 500)
    code = answer["Error"].get("Code")
    text = f"S3 answered {request} with {status} ({answer['Error'].get('Message') or code}) for {place}"
    if code == "NoSuchBucket":
        return InputError(f"The S3 bucket {bucket} does not exist. Create it with: aws s3 mb s3://{bucket}")
    if code in EXPIRED:
        return of_expired_keys(place)
    if code == "ConditionalRequestConflict" and request == "CompleteMultipartUpload":
        return UploadConflictError(text)
    if code in BUSY or status == 429 or (status >= 500 and status != 501):
        return UnavailableError(text)
    if code in _WRONG_KEYS:
        return PermissionError(f"{text}. Check the AWS keys, and that AWS_ENDPOINT_URL names their server")
    if code == "RequestTimeTooSkewed":
        return PermissionError(f"{text}. Set this host's clock")
    if status == 403:
        return PermissionError(f"{text}. {_allow(request, bucket)}")
    if status == 404:
        return not_found(place)
    if status == 412:
        return ConditionError(text)
    return OSError(text)


def not_found(place: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), place)


def of_failed_deletion(failure: dict[str, str], bucket: str) -> OSError:
    """Returns the error for one object in the answer to DeleteObjects."""
    text = f"s3://{bucket}/{failure['Key']} was not deleted: {failure['Code']}"
    if failure["Code"] in BUSY:
        return UnavailableError(text)
    if failure["Code"] == "AccessDenied":
        return PermissionError(f"{text}. {_allow('DeleteObjects', bucket)}")
    return OSError(text)


def of_no_answer(cause: Exception, bucket: str, place: str) -> UnavailableError:
    text = f"S3 cannot be reached for {place}: {cause}"
    if is_directory_bucket(bucket):  # S3 redirects a request to the right region only for other buckets.
        text += ". For a directory bucket, AWS_REGION must name the bucket's region"
    return UnavailableError(text)


def of_missing_credentials(place: str) -> NoCredentialsError:
    return NoCredentialsError(
        f"S3 refuses {place}, and no AWS credentials were found. "
        "Give this host or pod a role, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    )


def of_expired_keys(place: str) -> OSError:
    """Keys from a role or a file may be renewed in a moment, so only for those is it an outage."""
    if has_temporary_keys():
        return PermissionError(f"The temporary AWS keys in AWS_SESSION_TOKEN have expired. {USE_A_ROLE}")
    return UnavailableError(f"The AWS keys for {place} have expired, and nothing has renewed them yet")


def _allow(request: str, bucket: str) -> str:
    right = "s3express:CreateSession" if is_directory_bucket(bucket) else _RIGHTS.get(request, request)
    return f"Allow {right} in the role's policy and the bucket's"
