"""Runs the commands of docs/tutorial.md, and compares what they print with what the page shows."""

import math
import os
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.command import BIN, ROOT, STOPPING, Started, held_at, reached, release
from tests.support.small import metrics

PAGE = (ROOT / "docs/tutorial.md").read_text()
NUMBER = r"\d[\d,.]*(?:e-\d+)?"
# The laptop's run is cut to these sizes. It still reads its text more than once, as on the page.
STEPS = 40
TEXT_CHARACTERS = 30_000
STEP_OF_THE_STOP = 10


@dataclass
class Block:
    """A block of shell commands, and the output that the page shows for it."""

    commands: list[str]
    shown: str


def part(number):
    return re.search(rf"^## Part {number}:.*?(?=^## )", PAGE, re.DOTALL | re.MULTILINE)[0]


def blocks_of(text):
    found = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL)
    return [Block(commands.replace("\\\n", "").splitlines(), shown) for commands, shown in found]


def start(command, faults=None):
    """The command replaces its shell, so that a signal reaches the command."""
    shortened = command.replace("train.max_steps=600", f"train.max_steps={STEPS}")
    path = f"{BIN}:{os.environ['PATH']}"
    return Started(["-c", f"exec {shortened}"], env={"PATH": path}, faults=faults, program=["bash"])


def run(commands):
    return "".join(start(command).expect(0) for command in commands)


def run_until_ctrl_c(command):
    training = start(command, faults=held_at(STEP_OF_THE_STOP))
    try:
        training.wait_for(reached(STEP_OF_THE_STOP))
        training.process.send_signal(signal.SIGINT)
        training.wait_for(STOPPING)
        release()
        return training.expect(75)
    finally:
        training.kill()


def pattern_of(line, same_numbers):
    """Three dots match any text. The widths of columns may differ where the numbers do."""
    if same_numbers:
        return ".*".join(map(re.escape, line.split("...")))
    pieces = re.split(rf"(\.\.\.|{NUMBER}| +)", line)
    return "".join(map(_loose_pattern_of, pieces))


def _loose_pattern_of(piece):
    if piece == "...":
        return ".*"
    if re.fullmatch(NUMBER, piece):
        return NUMBER
    return " +" if piece.isspace() else re.escape(piece)


def assert_shown_lines_appear(block, output, same_numbers):
    """The line that counts the parameters depends on neither the run's length nor the text, so it must be exact."""
    lines = [line for line in block.shown.splitlines() if line != "..."]
    assert lines, f"The page shows no output for {block.commands}."
    for line in lines:
        pattern = pattern_of(line, same_numbers or " parameters in " in line)
        assert re.search(f"^{pattern}$", output, re.MULTILINE), f"{line!r} is not in:\n{output}"


@pytest.mark.slow
def test_the_laptops_part_goes_from_text_to_a_model_that_transformers_loads(forked):
    prepare, plan, train, resume, status, generate, export = blocks_of(part(1))
    write_text, tokenize = prepare.commands
    run([write_text])
    text = Path("python.txt").read_text()
    assert len(text) > 400_000
    Path("python.txt").write_text(text[:TEXT_CHARACTERS])

    assert_shown_lines_appear(prepare, run([tokenize]), same_numbers=False)
    assert_shown_lines_appear(plan, run(plan.commands), same_numbers=False)

    [train_command] = train.commands
    assert_shown_lines_appear(train, run_until_ctrl_c(train_command), same_numbers=False)
    assert 0 < len(metrics("runs/tiny")) < STEPS
    assert resume.commands == train.commands
    assert_shown_lines_appear(resume, run(resume.commands), same_numbers=False)
    curve = metrics("runs/tiny")
    assert [record["step"] for record in curve] == list(range(1, STEPS + 1))
    assert curve[0]["loss"] == pytest.approx(math.log(258), abs=0.2)
    assert curve[-1]["val_loss"] < 3.5

    assert_shown_lines_appear(status, run(status.commands), same_numbers=False)
    assert Path("runs/tiny/status.html").exists()

    sample = run(generate.commands)
    assert re.fullmatch(r"The function.{60}\n", sample, re.DOTALL)
    assert_shown_lines_appear(export, run(export.commands), same_numbers=False)
    [program] = re.findall(r"```python\n(.*?)```", part(1), re.DOTALL)
    assert sample in Started(["-c", program], program=[sys.executable]).expect(0)


@pytest.mark.heavy
def test_the_trn1_part_shows_the_real_plan_and_launch_script():
    needs_no_accelerator = ("trainer plan", "trainer render", "cat ")
    compared = 0
    for block in blocks_of(part(2)):
        output = run(command for command in block.commands if command.startswith(needs_no_accelerator))
        if block.shown:
            assert_shown_lines_appear(block, output, same_numbers=True)
            compared += 1
    assert compared == 2

    precompile_script = Path("compile.sh").read_text()
    assert "mode=precompile" in precompile_script
    assert "source=/mnt/runs/compile-cache," in precompile_script  # Training mounts the same cache.
