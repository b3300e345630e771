"""Makes moto follow the rules that S3's API reference gives for a directory bucket."""

import re

from tests.support.s3 import error

_SESSION = (
    "<CreateSessionResult><Credentials><SessionToken>session</SessionToken><SecretAccessKey>made-up</SecretAccessKey>"
    "<AccessKeyId>test</AccessKeyId><Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
)


def directory_bucket(s3):
    """Returns an address in the style of a directory bucket, under which the server's own bucket then answers."""
    name = f"{s3.bucket}--use1-az4--x-s3"

    def answer(request):
        for key in ("PATH_INFO", "RAW_URI", "REQUEST_URI"):
            request.environ[key] = request.environ[key].replace(name, s3.bucket)
        if request.name == "CreateSession":
            return 200, _SESSION
        if "HTTP_X_AMZ_S3SESSION_TOKEN" not in request.environ:  # The test's own client.
            return None
        request.environ["HTTP_AUTHORIZATION"] = request.environ["HTTP_AUTHORIZATION"].replace("/s3express/", "/s3/")
        if not request.name.startswith("List"):
            return None
        prefix = request.query.get("prefix", "")
        if (prefix and not prefix.endswith("/")) or "upload-id-marker" in request.query:
            return error(400, "InvalidRequest")
        listing = s3.ask_moto(request)
        if request.name == "ListObjectsV2":
            return 200, _reversed("CommonPrefixes", _reversed("Contents", listing))
        return 200, _page_of_one_upload(listing, after=request.query.get("key-marker", ""))

    s3.answers = answer
    return f"s3://{name}"


def _reversed(tag, listing):
    entry = re.compile(f"<{tag}>.*?</{tag}>", re.DOTALL)
    entries = entry.findall(listing)
    return entry.sub(lambda _: entries.pop(), listing)


def _page_of_one_upload(listing, after):
    """The marker is no key, and there is no marker of an upload's id."""
    entries = re.findall("<Upload>.*?</Upload>", listing, re.DOTALL)
    by_id = {re.search("<UploadId>(.*?)</UploadId>", entry)[1]: entry for entry in entries}
    remaining = sorted(upload_id for upload_id in by_id if upload_id > after)
    page = by_id[remaining[0]] if remaining else ""
    if len(remaining) > 1:
        page += f"<IsTruncated>true</IsTruncated><NextKeyMarker>{remaining[0]}</NextKeyMarker>"
    return f"<ListMultipartUploadsResult>{page}</ListMultipartUploadsResult>"
