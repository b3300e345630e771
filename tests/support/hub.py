"""A stand-in for the Hugging Face hub on loopback, for the real client library."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


@contextlib.contextmanager
def serving_data_set(files):
    """Serves `files` as the data set owner/corpus. Every other repository is gated. Yields the variables to use it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            status, headers, body = 403, {"X-Error-Code": "GatedRepo"}, b""
            if tree := re.fullmatch(r"/api/datasets/owner/corpus/tree/main/?(.*)", path):
                entries = [
                    {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                    for name, content in files.items()
                    if name.startswith(tree[1])
                ]
                status, headers, body = 200, {}, json.dumps(entries).encode()
            elif file := re.fullmatch(r"/datasets/owner/corpus/resolve/\w+/(.*)", path):
                body = files[file[1]]
                status, headers = 200, {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": COMMIT}
            _answer(self, status, headers, body)

        do_HEAD = do_GET

    with _serving(Handler) as variables:
        yield variables


def serving_model(folder, requests):
    """Serves a folder as the model owner/model. `requests` gets each path that is asked for."""
    return serving_models({"owner/model": folder}, requests)


@contextlib.contextmanager
def serving_models(folders, requests):
    """Serves each folder under its hub id."""
    contents = {name: {path.name: path.read_bytes() for path in folder.iterdir()} for name, folder in folders.items()}

    def listing(files):
        return [
            {"type": "file", "path": name, "rfilename": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            requests.append(path)
            name = "/".join(path.removeprefix("/api/models").split("/")[1:3])
            files = contents.get(name, {})
            if "/resolve/" in path:
                body = files.get(path.rpartition("/")[2])
            elif "/tree/" in path:
                body = json.dumps(listing(files)).encode()
            else:
                body = json.dumps({"id": name, "sha": COMMIT, "siblings": listing(files)}).encode()
            if body is None:
                _answer(self, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b"")
            else:
                _answer(self, 200, {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": COMMIT}, body)

        do_HEAD = do_GET

    with _serving(Handler) as variables:
        yield variables


@contextlib.contextmanager
def refusing_all(authorizations):
    """Serves no repository. `authorizations` gets that header of each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            authorizations.append(self.headers["Authorization"])
            _answer(self, 403, {"X-Error-Code": "GatedRepo"}, b"")

        do_HEAD = do_GET

    with _serving(Handler) as variables:
        yield variables


def _answer(handler, status, headers, body):
    handler.send_response(status)
    for name, value in (headers | {"Content-Length": str(len(body))}).items():
        handler.send_header(name, value)
    handler.end_headers()
    if handler.command == "GET":
        handler.wfile.write(body)


@contextlib.contextmanager
def _serving(handler):
    handler.log_message = lambda *_: None
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "HF_HOME": "hub-home"}
        server.shutdown()
