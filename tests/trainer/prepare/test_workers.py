"""Conversations are encoded in worker processes."""

import json
import os
from pathlib import Path

import pytest

from tests.support.command import Started, trainer, wait_until

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("chat_tokenizer")]

PREPARE = ["prepare", "chat.jsonl", "--tokenizer=base", "--chat-template=turns.jinja"]


def chats(count):
    records = ({"question": f"Count to {number}.", "answer": "1, 2, " * (number % 200 + 1)} for number in range(count))
    return "".join(f"{json.dumps(record)}\n" for record in records)


def written(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def start_and_wait_for_workers():
    started = Started([*PREPARE, "--out=tokens", "--workers=2"])
    started.wait_for(lambda: len(started.descendants()) >= 2)
    return started


def test_any_number_of_workers_gives_the_same_bytes():
    Path("chat.jsonl").write_text(chats(2000))
    for workers in (1, 3):
        trainer(*PREPARE, f"--out={workers}", f"--workers={workers}")
    assert written("1") == written("3")


def test_workers_end_with_a_command_that_is_killed():
    Path("chat.jsonl").write_text(chats(30_000))
    started = start_and_wait_for_workers()
    started.process.kill()
    started.expect(-9)
    wait_until(lambda: not started.descendants(), timeout=30)

    # No worker has kept the lock on the output.
    Path("chat.jsonl").write_text(chats(3))
    trainer(*PREPARE, "--out=tokens")


def test_a_worker_that_is_killed_is_named_as_the_cause():
    Path("chat.jsonl").write_text(chats(30_000))
    started = start_and_wait_for_workers()
    os.kill(started.descendants()[0].pid, 9)
    output = started.expect(1)
    assert "A worker was killed" in output
    assert "Traceback" not in output
