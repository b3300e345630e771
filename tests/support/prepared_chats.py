"""Runs `trainer prepare` on a few conversations, and reads back what it has made."""

import itertools
import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from entrypoint.cli import main
from tests.support.published import BEGIN, END, TURN, write_tokenizer
from trainer.formats.megatron import TokenFile

HEAD = "<|head|>"
TEMPLATES = {
    # Like Llama 3.1's, it adds to the system message, trims all, marks nothing, and writes a tool's call as JSON.
    "headers": "{{ bos_token }}<|head|>system\n\nToday is Monday.\n{% for m in messages %}"
    "{% if m.role != 'system' %}{{ '<|eot_id|>' if loop.first }}<|head|>{{ m.role }}{{ '\\n\\n' }}{% endif %}"
    "{{ m.tool_calls | tojson if 'tool_calls' in m else m.content | trim }}<|eot_id|>{% endfor %}"
    "{{ '<|head|>assistant\\n\\n' if add_generation_prompt }}",
    # Like SmolLM2's, it keeps all spaces, and a line break follows each turn.
    "turns": "{% for m in messages %}{{ '<|head|>' + m.role + '\\n' + m.content + '<|eot_id|>\\n' }}{% endfor %}"
    "{{ '<|head|>assistant\\n' if add_generation_prompt }}",
    # It has a place for everything, and shows the type of what it is given.
    "all": "{{ 'Tools: ' + tools | tojson if tools }}{% for m in messages %}<|head|>{{ m.role }}\n"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}{{ m.tool_call_id }}"
    "{% for call in m.tool_calls or [] %} Call {{ call.function | tojson }}{% endfor %}<|eot_id|>{% endfor %}"
    "{{ '<|head|>assistant\\n' if add_generation_prompt }}",
    "marked": "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}"
    "{% endgeneration %}{% else %}[{{ m.content }}]{% endif %}{% endfor %}",
}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes: yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": " สวัสดี {{ 7 * 7 }}\n"},
    {"role": "assistant", "content": "\n assistant 🙂 "},
    {"role": "user", "content": "Thanks."},
]
PAIR = [{"role": "user", "content": "Add.\n\n1, 2"}, {"role": "assistant", "content": "3"}]


@pytest.fixture
def chat_tokenizer():
    """Writes a tokenizer with no template into ./base, and each template into ./NAME.jinja."""
    write_tokenizer("base", [BEGIN, END, TURN, HEAD], around=f"{BEGIN} $A", bos_token=BEGIN, eos_token=END)
    for name, template in TEMPLATES.items():
        Path(f"{name}.jinja").write_text(template)


def write_lines(*records):
    Path("chat.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return "chat.jsonl"


def prepare(file, template="headers.jinja", *flags, status=0):
    named = [f"--chat-template={template}"] if template else []
    assert main(["prepare", file, "--tokenizer=base", "--out=tokens", *named, *flags]) == status


def examples():
    """Returns each example's ids, and the text of each stretch that counts."""
    file, tokenizer, found = TokenFile.at("tokens/tokens"), AutoTokenizer.from_pretrained("tokens"), []
    for start, length in zip(*file.examples(), strict=True):
        ids, counted = file.read(start, start + length).tolist(), file.counted(start, start + length)
        runs = itertools.groupby(range(length), counted.__getitem__)
        found.append((ids, [tokenizer.decode([ids[at] for at in run]) for counts, run in runs if counts]))
    return found


def ids_of(messages, folder="tokens", **options):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False, **options)


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def learnt():
    """Returns the stretches that count, for each example."""
    return [answers for _, answers in examples()]
