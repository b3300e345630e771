"""The speed of prepare on chats, over that of transformers' apply_chat_template in a loop, and its peak memory.

python scripts/bench/chats.py TEXT_FILE [--tokenizer NAME] [--chat-template FILE] [--megabytes 20] [--rounds 3]

The chats are cut from the text. Both contenders read the same file, and may use all the cores that this process has.
Start-up is left out of both: prepare's is the time that the command takes for a few chats. The tokenizer alone, on
all cores and on text that is already written, shows the most that any program could reach.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer

from trainer.formats.token_manifest import TokenManifest


@dataclass(frozen=True)
class Kind:
    """A kind of chat. Lengths are the medians of log-normal distributions."""

    name: str
    fewest_answers: int
    most_answers: int
    question_words: int
    answer_words: int


KINDS = [
    Kind("Alpaca-like pairs", fewest_answers=1, most_answers=1, question_words=12, answer_words=35),
    Kind("UltraChat-like conversations", fewest_answers=2, most_answers=6, question_words=35, answer_words=190),
]


@dataclass(frozen=True)
class Timing:
    seconds: float
    tokens: int


@dataclass(frozen=True)
class ChatFile:
    path: Path
    kind: Kind
    words: list[str]

    def write(self, megabytes: float) -> int:
        """Returns the number of chats."""
        generator = random.Random(0)
        chats = 0
        with self.path.open("wb") as stream:
            while stream.tell() < megabytes * 1e6:
                messages = []
                for _ in range(generator.randint(self.kind.fewest_answers, self.kind.most_answers)):
                    messages.append({"role": "user", "content": self._passage(generator, self.kind.question_words)})
                    messages.append({"role": "assistant", "content": self._passage(generator, self.kind.answer_words)})
                stream.write(json.dumps({"messages": messages}, ensure_ascii=False).encode() + b"\n")
                chats += 1
        return chats

    def _passage(self, generator: random.Random, median_words: int) -> str:
        length = 1 + round(median_words * generator.lognormvariate(0, 0.6))
        start = generator.randrange(max(1, len(self.words) - length))
        return " ".join(self.words[start : start + length]).strip()


class Contenders:
    def __init__(self, tokenizer: str, chat_template: Path | None, out: Path) -> None:
        self._out = out
        self._flags = [f"--tokenizer={tokenizer}", f"--out={out}"]
        self._reference = AutoTokenizer.from_pretrained(tokenizer, model_max_length=sys.maxsize)
        if chat_template:
            self._flags.append(f"--chat-template={chat_template}")
            self._reference.chat_template = chat_template.read_text(encoding="utf-8")

    def time_prepare(self, chats: Path) -> Timing:
        started = time.perf_counter()
        subprocess.run(self._command(chats), check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        tokens = TokenManifest.read(self._out).tokens
        shutil.rmtree(self._out)
        return Timing(seconds, tokens)

    def time_tokenizer(self, chats: Path) -> float:
        with chats.open("rb") as lines:
            conversations = [json.loads(line)["messages"] for line in lines]
        texts = self._reference.apply_chat_template(conversations, tokenize=False)
        started = time.perf_counter()
        for first in range(0, len(texts), 256):
            self._reference.backend_tokenizer.encode_batch_fast(texts[first : first + 256], add_special_tokens=False)
        return time.perf_counter() - started

    def time_transformers(self, chats: Path) -> Timing:
        started = time.perf_counter()
        tokens = 0
        with chats.open("rb") as lines:
            for line in lines:
                messages = json.loads(line)["messages"]
                tokens += len(self._reference.apply_chat_template(messages, return_dict=False))
        return Timing(time.perf_counter() - started, tokens)

    def peak_of_prepare_mb(self, chats: Path) -> float:
        """Of its largest process. GNU time measures it, since a child of this process would inherit this one's peak."""
        with tempfile.NamedTemporaryFile("r") as report:
            measure = ["time", "--format=%M", f"--output={report.name}"]
            subprocess.run([*measure, *self._command(chats)], check=True, stdout=subprocess.DEVNULL)
            kilobytes = float(report.read())
        shutil.rmtree(self._out)
        return kilobytes * 1024 / 1e6

    def _command(self, chats: Path) -> list[str]:
        return [sys.executable, "-m", "entrypoint", "prepare", str(chats), *self._flags]


def report_speed(contenders: Contenders, chats: ChatFile, megabytes: float, rounds: int) -> None:
    chats.write(0.001)
    contenders.time_prepare(chats.path)
    contenders.time_transformers(chats.path)
    start_up_s = statistics.median(contenders.time_prepare(chats.path).seconds for _ in range(3))

    count = chats.write(megabytes)
    ours = []
    theirs = []
    ceilings = []
    for _ in range(rounds):  # They take turns, so that a change in the machine's load falls on both.
        whole = contenders.time_prepare(chats.path)
        ours.append(Timing(whole.seconds - start_up_s, whole.tokens))
        theirs.append(contenders.time_transformers(chats.path))
        ceilings.append(theirs[-1].seconds / contenders.time_tokenizer(chats.path))
    ratios = [their.seconds / our.seconds for our, their in zip(ours, theirs, strict=True)]
    for name, timings in (("prepare", ours), ("apply_chat_template", theirs)):
        seconds = statistics.median(timing.seconds for timing in timings)
        print(f"  {name}: {count:,} chats to {timings[0].tokens:,} tokens in {seconds:.2f} s")
    print(f"  prepare's start-up, which is left out, takes {start_up_s:.2f} s")
    print(f"  the tokenizer alone is {statistics.median(ceilings):.2f}x as fast")
    print(f"  prepare is {statistics.median(ratios):.2f}x as fast (rounds: {min(ratios):.2f}x to {max(ratios):.2f}x)")


def report_memory(contenders: Contenders, chats: ChatFile, megabytes: float) -> None:
    chats.write(megabytes)
    small_mb = contenders.peak_of_prepare_mb(chats.path)
    chats.write(10 * megabytes)
    large_mb = contenders.peak_of_prepare_mb(chats.path)
    growth = large_mb / small_mb
    print(f"  prepare's peak memory: {small_mb:.0f} MB, and {large_mb:.0f} MB at 10x the input ({growth:.2f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file of prose, with spaces between its words")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    parser.add_argument("--chat-template", type=Path, help="a .jinja file; default: the tokenizer's")
    parser.add_argument("--megabytes", type=float, default=20, help="of each kind of chat")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    # Line breaks stay inside the words, so that messages have paragraphs.
    words = [word for word in options.text.read_text(encoding="utf-8").split(" ") if word.strip()]
    with tempfile.TemporaryDirectory() as scratch:
        contenders = Contenders(options.tokenizer, options.chat_template, Path(scratch, "tokens"))
        for kind in KINDS:
            print(f"{kind.name}, {options.megabytes:g} MB, on {len(os.sched_getaffinity(0))} cores")
            chats = ChatFile(Path(scratch, "chats.jsonl"), kind, words)
            report_speed(contenders, chats, options.megabytes, options.rounds)
            report_memory(contenders, chats, options.megabytes)


if __name__ == "__main__":
    main()
