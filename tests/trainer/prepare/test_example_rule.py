"""The rule for examples, on random conversations, with transformers as the only reference.

An example is the prompt that the model will get in use, followed by all that it must write, up to and including the
token that ends its turn. The loss counts that second part and nothing else.

To run these tests on real templates, set CHAT_TEMPLATE_DIR (see tests/support/chat_templates.py).
"""

import itertools
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from entrypoint.cli import main
from tests.support.chat_templates import OPEN_THINK_BLOCK, OWN_FOLDER, Template, template_paths
from tests.support.chats import MARK, Chat, ChatMaker, Shape, byte_level_tokenizer, metaspace_tokenizer
from trainer.formats.megatron import TokenFile

SEED = 30
ANSWERS_PER_CHAT = [1] * 10 + [2] * 6 + [3, 3, 4, 5, 8, 40]
ANSWERS_PER_AGENT_TRACE = [2, 3, 5, 20]
TOKENIZERS = {"byte_level": byte_level_tokenizer, "metaspace": metaspace_tokenizer}

ONE_CALL = Shape(has_text=False, calls=1)
TWO_CALLS = Shape(has_text=False, calls=2)
TEXT_AND_CALL = Shape(calls=1)
REASONING_FIELD = Shape(reasoning_in="field")

each_template = pytest.mark.parametrize("path", template_paths(), ids=lambda path: path.stem)


@dataclass(frozen=True)
class Stretch:
    """Counted tokens that follow each other."""

    example: list[int]
    start: int
    stop: int

    @property
    def ids(self):
        return self.example[self.start : self.stop]

    @property
    def ids_before(self):
        return self.example[: self.start]


def load(path, tokenizer=byte_level_tokenizer):
    Path("base").mkdir()
    return Template(path, tokenizer(), Path("base"))


def prepare(chats, *flags, out="tokens"):
    lines = [json.dumps(chat.record(), ensure_ascii=False) + "\n" for chat in chats]
    Path("input.jsonl").write_text("".join(lines))
    return main(["prepare", "input.jsonl", "--tokenizer=base", f"--out={out}", *flags])


def read_stretches(folder):
    file = TokenFile.at(f"{folder}/tokens")
    stretches = []
    for first, length in zip(*file.examples(), strict=True):
        example = file.read(first, first + length).tolist()
        counted = file.counted(first, first + length).tolist()
        assert any(counted), "An example teaches nothing."
        start = 0
        for counts, run in itertools.groupby(counted):
            stop = start + len(list(run))
            if counts:
                stretches.append(Stretch(example, start, stop))
            start = stop
    return stretches


def check_token_files(template, chats, folder="tokens"):
    stretches = read_stretches(folder)
    counted_marks = [MARK.findall(template.decode(stretch.ids)) for stretch in stretches]
    learnt_marks = [chat.turns[place].marks() for chat in chats for place in chat.learnt_places()]
    assert counted_marks == learnt_marks, "Each answer must count once, whole and in order, and nothing else may."

    remaining = iter(stretches)
    for chat in chats:
        own_stretches = {place: next(remaining) for place in chat.learnt_places()}
        for place, stretch in own_stretches.items():
            check_prompt(template, chat, place, stretch)
            check_answer(template, chat, place, stretch)
        check_it_is_split_only_if_rewritten(template, chat, list(own_stretches.values()))


def check_prompt(template, chat, place, stretch):
    prompt = template.text(chat.turns[:place], chat.tools, is_prompt=True)
    prompt_ids = template.ids(prompt)
    if stretch.ids_before != prompt_ids:  # Texts make the clearer report.
        assert template.decode(stretch.ids_before) == template.decode(prompt_ids), "The prompt has other text."
    assert stretch.ids_before == prompt_ids, "The prompt has the right text, in other tokens."


def check_answer(template, chat, place, stretch):
    answer = chat.turns[place]
    history = chat.turns[:place]
    counted_text = template.decode(stretch.ids)
    # Once an answer is added, Mistral's template loses the system prompt, and gpt-oss's drops earlier reasoning. Each
    # writes the answer alike after a lone question.
    lone_question = [{"role": "user", "content": "Why?"}]
    for earlier in (history, lone_question):
        prompt = template.text(earlier, chat.tools, is_prompt=True)
        rendering = template.through_turn_end(template.text([*earlier, answer], chat.tools))
        if rendering.startswith(prompt) and answer.reasoning in rendering[len(prompt) :]:
            assert counted_text == rendering[len(prompt) :], "The counted text is not what follows the prompt."
            check_answers_tokens(template, prompt, rendering, stretch)
            return
    check_think_block(template, chat, place, counted_text)


def check_answers_tokens(template, prompt, rendering, stretch):
    """An answer has the ids that it has in the rendering, unless it merges with the prompt's last token there."""
    prompt_ids = template.ids(prompt)
    rendered_ids = template.ids(rendering)
    if rendered_ids[: len(prompt_ids)] == prompt_ids:
        assert stretch.ids == rendered_ids[len(prompt_ids) :], "The answer has the right text, in other tokens."


def check_think_block(template, chat, place, counted_text):
    """For a template that opens a think block in the prompt, or cuts reasoning. Only spaces are left to choice."""
    answer = chat.turns[place]
    history = chat.turns[:place]
    prompt = template.text(history, chat.tools, is_prompt=True)
    before_block = OPEN_THINK_BLOCK.sub("", prompt)
    rendering = template.text([*history, replace(answer, reasoning="")], chat.tools)
    assert rendering.startswith(before_block), "This test cannot tell what the template makes of the answer."
    after_block = template.through_turn_end(rendering)[len(before_block) :].lstrip()

    opener = "<think>" if before_block == prompt else ""
    parts = [opener, answer.reasoning, "</think>", after_block]
    pattern = r"\s*".join(map(re.escape, parts))
    assert re.fullmatch(pattern, counted_text), f"{counted_text!r} is not made of {parts}."


def check_it_is_split_only_if_rewritten(template, chat, stretches):
    """If transformers' ids of the whole conversation begin with each prompt and its answer, they are the example."""
    whole = template.ids(template.text(chat.turns, chat.tools))
    if all(whole[: stretch.stop] == stretch.example[: stretch.stop] for stretch in stretches):
        for stretch in stretches:
            assert stretch.example == whole, "A conversation that is never rewritten must be one whole example."


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@each_template
def test_each_answer_is_learnt_once_after_the_prompt_that_it_gets_in_use(path, tokenizer):
    template = load(path, TOKENIZERS[tokenizer])
    maker = ChatMaker(f"{SEED} {path.stem} {tokenizer}")
    chats = [maker.chat(template, answers) for answers in ANSWERS_PER_CHAT]
    chats += [maker.chat(template, answers, is_agent_trace=True) for answers in ANSWERS_PER_AGENT_TRACE]
    assert prepare(chats) == 0
    check_token_files(template, chats)


def chats_with_no_place(template, maker):
    """Returns a conversation for each thing that the template cannot hold, by a pattern for that thing's name."""

    def pair(shape):
        return [maker.question(), maker.answer(shape)]

    chats = {}
    if not template.holds_system:
        chats["system"] = Chat([maker.system(), *pair(Shape())])
    if not template.holds_tools:
        chats["tools"] = Chat(pair(Shape()), maker.tools())
    if ONE_CALL not in template.shapes:
        chats["call"] = Chat(pair(ONE_CALL))
    elif TWO_CALLS not in template.shapes:
        chats["call"] = Chat(pair(TWO_CALLS))
    if ONE_CALL in template.shapes and TEXT_AND_CALL not in template.shapes:
        chats["text|call"] = Chat(pair(TEXT_AND_CALL))  # One template drops the text, and another the call.
    if REASONING_FIELD not in template.shapes and "think>" not in template.source:
        chats["reasoning"] = Chat(pair(REASONING_FIELD))
    return chats


@each_template
def test_what_a_template_has_no_place_for_is_refused_by_name_or_skipped_and_listed(path, capsys):
    template = load(path)
    maker = ChatMaker(SEED)
    usable = Chat([maker.question(), maker.answer(Shape())])
    unusable = chats_with_no_place(template, maker)

    for number, (name, chat) in enumerate(unusable.items()):
        assert prepare([usable, chat], out=f"refused-{number}") == 2, f"It has taken {chat.record()}."
        assert re.search(f"line 2: .*({name})", capsys.readouterr().err, re.IGNORECASE)

    assert prepare([*unusable.values(), usable], "--skip-broken") == 0
    check_token_files(template, [usable])
    listing = Path("tokens/skipped-records.txt")
    listed = listing.read_text().splitlines() if listing.exists() else []
    for number, (name, line) in enumerate(zip(unusable, listed, strict=True), 1):
        assert re.search(f"line {number}: .*({name})", line, re.IGNORECASE)


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("like_llama", ["call", "text|call", "reasoning"]),
        ("like_qwen", []),
        ("like_mistral", ["text|call", "reasoning"]),
        ("like_gemma", ["tools", "call", "reasoning"]),
        ("like_r1", ["tools", "text|call"]),
        ("bare", ["system", "tools", "call", "reasoning"]),
    ],
)
def test_probing_finds_what_each_of_our_templates_cannot_hold(name, refused):
    """A probe that found too little would leave the tests above with nothing but plain conversations."""
    template = load(OWN_FOLDER / f"{name}.jinja")
    assert list(chats_with_no_place(template, ChatMaker(SEED))) == refused
    assert (REASONING_FIELD in template.shapes) == ("reasoning" not in refused)


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize(("prompt", "answer"), [("assistant\n", "\n"), ("the ", "rain")])
def test_the_tokenizers_merge_across_the_end_of_a_prompt(tokenizer, prompt, answer):
    """Tokenizers that did not would hide faults at that boundary."""
    engine = Tokenizer.from_str(TOKENIZERS[tokenizer]())
    prompt_ids = engine.encode(prompt).ids
    assert engine.encode(prompt + answer).ids[: len(prompt_ids)] != prompt_ids
