"""Starts the trainer as a user does, with all output in one log."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from trainer.runs.folder import RunFolder

_TRAINER = [sys.executable, "-P", "-m", "entrypoint"]


class CheckFailed(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


class Runs:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="runs-", dir=folder))
        self.cache = self.folder / "compile-cache"  # Empty, so that no graph of an earlier try passes for precompiled.
        self.kept_cache = folder / "compile-cache"  # For the timed recipes, which take long to compile.
        self.log = self.folder / "log.txt"

    def start(self, run: str, *settings: str, **probes: dict[str, Any]) -> subprocess.Popen[bytes]:
        """`probes` maps functions of acceptance.probes to their arguments. Every rank calls them before it starts."""
        places = [f"run.dir={self.folder / run}", f"precompile.cache={self.cache}", "run.max_restarts=0"]
        # The checks count the graphs in this cache, so no variable may name another.
        elsewhere = ("TORCHINDUCTOR_CACHE_DIR", "NEURON_COMPILE_CACHE_URL", "TORCH_NEURONX_NEFF_CACHE_DIR")
        environment = {name: value for name, value in os.environ.items() if name not in elsewhere}
        if probes:
            here = Path(__file__).parent
            paths = filter(None, [str(here / "site"), str(here.parent), os.environ.get("PYTHONPATH")])
            environment |= {"PYTHONPATH": os.pathsep.join(paths), "ACCEPT_PROBES": json.dumps(probes)}
        with self.log.open("ab") as log:
            return subprocess.Popen([*_TRAINER, "train", *places, *settings], env=environment, stdout=log, stderr=log)

    def finish(self, process: subprocess.Popen[bytes], status: int) -> None:
        require(process.wait() == status, f"exit status {process.returncode}; see {self.log}")

    def plan(self, *settings: str) -> dict[str, Any]:
        result = subprocess.run([*_TRAINER, "plan", "--json", *settings], capture_output=True, text=True)
        require(result.returncode == 0, result.stderr.strip())
        return json.loads(result.stdout)

    def write_documents(self) -> Path:
        """Returns token files of short documents: the paragraphs of Python's own help."""
        paragraphs = [paragraph for topic in topics.values() for paragraph in topic.split("\n\n") if paragraph.strip()]
        text = self.folder / "paragraphs.jsonl"
        text.write_text("".join(json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs))
        tokens = self.folder / "paragraphs"
        command = [*_TRAINER, "prepare", str(text), "--tokenizer=bytes", f"--out={tokens}"]
        result = subprocess.run(command, capture_output=True, text=True)
        require(result.returncode == 0, result.stderr.strip())
        return tokens

    def metrics(self, run: str) -> list[dict[str, Any]]:
        return RunFolder(str(self.folder / run)).metrics()

    def saves(self, run: str) -> list[dict[str, Any]]:
        return [event for event in RunFolder(str(self.folder / run)).events() if event["event"] == "saved"]
