"""Runs the code of docs/new-language.md and docs/serving.md, with a small model in place of SmolLM2."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.command import BIN, ROOT, Started
from tests.support.new_language import ENGLISH, sentences, write_base_model
from tests.support.published import TURN
from tests.support.small import metrics

SHORTER = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "chat.jinja",
    "HuggingFaceTB/SmolLM2-135M": "base",
    "--new-tokens 1000": "--new-tokens 100",
    "max_steps: 240": "max_steps: 64",
}


def blocks(page):
    text = (ROOT / "docs" / page).read_text()
    for long, short in SHORTER.items():
        text = text.replace(long, short)
    return re.findall(r"```(sh|yaml|python)\n(.*?)```", text, re.DOTALL)


def run(program, code):
    return Started(["-c", code], env={"PATH": f"{BIN}:{os.environ['PATH']}"}, program=program).expect(0)


@pytest.mark.slow
def test_the_guide_leads_from_text_to_an_export_that_transformers_serves(forked):
    guide = blocks("new-language.md")
    [config] = [code for kind, code in guide if kind == "yaml"]
    Path("language.yaml").write_text(config)
    languages = [name for name in re.findall(r"tokens/(\w+)", config) if name != "eng"]
    articles = [{"lang": name, "text": "\n".join(sentences(10, seed))} for name in languages for seed in range(8)]
    Path("udhr.jsonl").write_text("".join(json.dumps(article) + "\n" for article in articles))
    Path("english.txt").write_text(ENGLISH[:9000])
    Path("chat.jinja").write_text("{% for m in messages %}{{ m.content }}" + TURN + "{% endfor %}")
    write_base_model()

    for kind, code in guide:
        if kind == "sh":
            run(["bash", "-e"], code)
        elif kind == "python":
            run([sys.executable], code)
    change = metrics("runs/language")[-1]["changes"]["val_bits_per_byte"]
    assert change["of_base"] and change["change"] < 0
    assert json.loads(Path("model/config.json").read_text())["vocab_size"] == 403

    with_transformers = next(code for kind, code in blocks("serving.md") if kind == "python")
    run([sys.executable], with_transformers)
