"""moto's S3 server on loopback, behind switches that make it fail, refuse, or answer as another server does."""

import io
import logging
import threading
from dataclasses import dataclass
from urllib.parse import parse_qsl

import pytest

# By AWS's "Required permissions for Amazon S3 API operations".
RIGHTS = {
    "s3:ListBucket": {"ListObjectsV2"},
    "s3:GetObject": {"GetObject", "HeadObject"},
    "s3:PutObject": {"PutObject", "CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"},
    "s3:DeleteObject": {"DeleteObject", "DeleteObjects"},
    "s3:ListBucketMultipartUploads": {"ListMultipartUploads"},
    "s3:AbortMultipartUpload": {"AbortMultipartUpload"},
}
# A request's name, by its method and a word of its query. The first that fits counts.
_NAMES = [
    ("GET", "session", "CreateSession"),
    ("GET", "list-type", "ListObjectsV2"),
    ("GET", "uploads", "ListMultipartUploads"),
    ("POST", "uploads", "CreateMultipartUpload"),
    ("POST", "uploadId", "CompleteMultipartUpload"),
    ("POST", "delete", "DeleteObjects"),
    ("PUT", "uploadId", "UploadPart"),
    ("DELETE", "uploadId", "AbortMultipartUpload"),
]


@dataclass
class Request:
    name: str  # As in S3's API.
    query: dict
    body: bytes
    environ: dict  # WSGI's. moto sees what a test changes in it.

    @classmethod
    def read(cls, environ):
        method = environ["REQUEST_METHOD"]
        query = dict(parse_qsl(environ["QUERY_STRING"], keep_blank_values=True))
        fitting = (name for its_method, word, name in _NAMES if its_method == method and word in query)
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        return cls(next(fitting, f"{method.title()}Object"), query, body, environ)


def error(status, code):
    """Returns an answer for `S3Server.answers` to give."""
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"


class S3Server:
    """`fails` picks requests for a 503. `answers` takes a Request, and may return a status and a body for it."""

    def __enter__(self):
        pytest.importorskip("moto", reason="moto is only in the default environment")
        import boto3
        from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.fails = lambda method, path: False
        self.answers = lambda request: None
        self.requests, self._one_at_a_time = [], threading.Lock()
        self._app = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
            "AWS_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "2",
        }
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="test", aws_secret_access_key="test"
        )
        self.bucket = f"bucket-{self._server.server_port}"
        self.url = f"s3://{self.bucket}"
        self.client.create_bucket(Bucket=self.bucket)
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def etags(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return {
            item["Key"]: (item["ETag"], item["LastModified"]) for page in pages for item in page.get("Contents", [])
        }

    def put(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content)

    def uploads(self):
        return [item["Key"] for item in self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])]

    def deny(self, *rights):
        denied = set().union(*(RIGHTS[right] for right in rights))
        self.answers = lambda request: error(403, "AccessDenied") if request.name in denied else None

    def ask_moto(self, request):
        """Returns the body of moto's own answer, for `answers` to rework."""
        with self._one_at_a_time:
            return b"".join(self._app(request.environ, lambda *_: None)).decode()

    def _serve(self, environ, respond):
        method = environ["REQUEST_METHOD"]
        path = environ["PATH_INFO"]
        self.requests.append((method, path))
        request = Request.read(environ)
        answer = (503, "") if self.fails(method, path) else self.answers(request)
        if answer:
            status, text = answer
            respond(f"{status} Planted", [("Content-Length", str(len(text.encode())))])
            return [text.encode()]
        with self._one_at_a_time:  # S3's conditional writes are atomic, and moto's are not.
            return list(self._app(environ, respond))
