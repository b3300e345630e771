"""What an output in S3 costs `prepare`, and how many cores one reader can feed. S3 is moto, on loopback.

python -m scripts.bench.prepare_to_s3 TOKENIZER [MEGABYTES]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from tests.support.s3 import S3Server
from trainer.prepare.chunks import Position, read_chunks
from trainer.prepare.encode import reader_for
from trainer.prepare.inputs import find_inputs
from trainer.prepare.options import Options
from trainer.tokens.tokenizer import load_tokenizer

# It takes the largest spills, as a corpus of over 32 GB does.
_PREPARE = """
import sys
from entrypoint.cli import main
from trainer.prepare.to_s3 import bundles
bundles._WANTED_SPILLS = 1
sys.exit(main())
"""


def corpus(megabytes: int) -> bytes:
    text = "".join(topics.values())
    lines = (json.dumps({"text": text[start : start + 4000]}) + "\n" for start in range(0, len(text), 4000))
    block = "".join(lines).encode()
    return block * round(megabytes * 1e6 / len(block))


def measure_prepare(source: str, tokenizer: str, out: str) -> float:
    """Prints the cost on one core, and returns its CPU seconds. GNU time is used, since a fork inherits its peak."""
    with tempfile.NamedTemporaryFile("r") as report:
        command = ["time", "--format=%U %S %M", f"--output={report.name}", sys.executable, "-c", _PREPARE]
        command += ["prepare", source, f"--tokenizer={tokenizer}", f"--out={out}", "--workers=1"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        user_s, system_s, kilobytes = map(float, report.read().split())
    print(f"--out {out}: {user_s + system_s:.1f} CPU seconds, and a peak of {kilobytes * 1024 / 1e6:.0f} MB.")
    return user_s + system_s


def measure_reading(source: str, tokenizer: str) -> float:
    """Returns the CPU seconds in which a reader makes chunks of the source."""
    inputs = find_inputs([source], Path("unused"))
    read = reader_for(Options(), load_tokenizer(tokenizer))
    began_s = time.thread_time()
    for _ in read_chunks(inputs, read, Options(), Position()):
        pass
    return time.thread_time() - began_s


def main(tokenizer: str, megabytes: str = "70") -> None:
    with S3Server() as s3, tempfile.TemporaryDirectory() as folder:
        os.environ.update(s3.environment)
        s3.put("text.jsonl", corpus(int(megabytes)))
        source = f"{s3.url}/text.jsonl"
        measure_prepare(source, tokenizer, f"{folder}/tokens")
        prepare_s = measure_prepare(source, tokenizer, f"{s3.url}/tokens")
        reading_s = measure_reading(source, tokenizer)
    print(f"Reading alone takes {reading_s:.2f} CPU seconds, which is 1/{prepare_s / reading_s:.0f} of the work.")


if __name__ == "__main__":
    main(*sys.argv[1:])
