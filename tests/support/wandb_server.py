"""A stand-in for the closed server of Weights & Biases, on loopback. It answers what the real client asks of a run."""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PROJECT = {"id": "project", "name": "llama", "entity": {"id": "entity", "name": "team"}}


@dataclass
class Run:
    name: str = ""
    tags: list = field(default_factory=list)
    history: list = field(default_factory=list)


class WandbServer:
    def __enter__(self):
        self.runs = {}  # By id, the oldest first.
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
                content = json.dumps(answer(self.path, request)).encode()
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            def do_PUT(self):
                self.rfile.read(int(self.headers["Content-Length"] or 0))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self._address = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"WANDB_MODE": "online", "WANDB_BASE_URL": self._address, "WANDB_API_KEY": "0" * 40}
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, request):
        if path.endswith("/file_stream"):
            self._append(self.runs[path.split("/")[-2]], request.get("files", {}).get("wandb-history.jsonl"))
            return {"exitcode": None, "limits": {}}
        operation = re.search(r"(?:query|mutation)\s+(\w+)", request.get("query", ""))
        handlers = {
            "Viewer": self._viewer,
            "UpsertBucket": self._upsert,
            "RunResumeStatus": self._resume_status,
            "CreateRunFiles": self._create_files,
        }
        handler = handlers.get(operation and operation[1])
        return {"data": handler(request.get("variables")) if handler else {}}

    def _append(self, run, chunk):
        if chunk:
            run.history[chunk["offset"] :] = map(json.loads, chunk["content"])

    def _viewer(self, _):
        return {"viewer": {"id": "user", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}

    def _create_files(self, variables):
        files = [{"name": name, "uploadUrl": f"{self._address}/upload"} for name in variables["files"]]
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}

    def _upsert(self, variables):
        run_id = variables.get("name") or variables["id"]
        run = self.runs.setdefault(run_id, Run())
        run.name = variables.get("displayName") or run.name
        run.tags = variables.get("tags") or run.tags
        bucket = {"id": run_id, "name": run_id, "displayName": run.name, "project": _PROJECT}
        return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.history)}}}

    def _resume_status(self, variables):
        run = self.runs.get(variables["name"])
        bucket = run and {
            "id": variables["name"],
            "name": variables["name"],
            "displayName": run.name,
            "tags": run.tags,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": "{}",
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }
        return {"model": _PROJECT | {"bucket": bucket}}
