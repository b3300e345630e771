"""Chat templates as transformers runs them, and what each can hold. Nothing here uses the trainer's code.

A folder of templates has NAME.jinja, and NAME.json with its bos_token, eos_token and added_tokens. Those in templates/
behave as well-known ones do. CHAT_TEMPLATE_DIR names another folder, for the real ones.
"""

import itertools
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import jinja2
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.chats import MARK, SHAPES, Answer, ChatMaker, Shape, Spelling

OWN_FOLDER = Path(__file__).with_name("templates")
OPEN_THINK_BLOCK = re.compile(r"<think>\s*\Z")


def template_paths():
    folder = Path(os.environ.get("CHAT_TEMPLATE_DIR") or OWN_FOLDER).resolve()
    paths = sorted(folder.glob("*.jinja"))
    assert paths, f"{folder} has no .jinja file."
    return paths


class Template:
    """Writes a tokenizer with the template and its tokens into `folder`, and finds out what the template can hold."""

    def __init__(self, path, tokenizer_json, folder):
        self.folder = folder
        self.source = path.read_text()
        settings = json.loads(path.with_suffix(".json").read_text())
        _write_tokenizer(folder, tokenizer_json, settings, self.source)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self._added_ids = set(self.tokenizer.added_tokens_decoder)
        special = [token["content"] for token in settings["added_tokens"] if token["special"]]
        self._special_token = re.compile("|".join(map(re.escape, special)))

        self._maker = ChatMaker(seed=0)
        self._question = self._maker.question()
        self._prompt = self.text([self._question], is_prompt=True, spelling=Spelling())
        self.spelling = self._find_spelling()
        system = self._maker.system()
        tools = self._maker.tools()
        self.holds_system = self._keeps(system, [system, self._question], is_prompt=True)
        self.holds_tools = self._keeps(tools, [self._question], tools=tools, is_prompt=True)
        self.shapes = [shape for shape in SHAPES if self._holds(shape)]

    def text(self, turns, tools=None, is_prompt=False, spelling=None):
        spelling = spelling or self.spelling
        messages = [turn.message(spelling) if isinstance(turn, Answer) else turn for turn in turns]
        options = {"tools": tools, "add_generation_prompt": is_prompt}
        if all(message["content"] is not None for message in messages):
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        # In transformers 5.27, apply_chat_template drops a content of None, which R1's template needs beside calls.
        tokens = self.tokenizer.special_tokens_map
        texts, _ = render_jinja_template([messages], chat_template=self.source, **options, **tokens)
        return texts[0]

    def ids(self, text):
        """Encodes a rendering, as apply_chat_template does."""
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def decode(self, ids):
        """Added tokens bypass the decoder, which would turn the ▁ in DeepSeek's into a space."""
        engine = self.tokenizer.backend_tokenizer
        pieces = []
        for is_added, run in itertools.groupby(ids, self._added_ids.__contains__):
            run_ids = list(run)
            pieces += map(engine.id_to_token, run_ids) if is_added else [engine.decode(run_ids)]
        return "".join(pieces)

    def through_turn_end(self, text):
        """Cuts the text after the first special token that follows its last mark. Without one, nothing is left."""
        last_mark = list(MARK.finditer(text))[-1]
        turn_end = self._special_token.search(text, last_mark.end())
        return text[: turn_end.end()] if turn_end else ""

    def _keeps(self, piece, turns, **options):
        """Says whether the rendering has all of the piece's marks. An answer must also come to the end of its turn."""
        try:
            text = self.text(turns, **options)
        except (jinja2.TemplateError, TypeError):
            return False
        if isinstance(piece, Answer):
            text = self.through_turn_end(text)
        return all(mark in text for mark in MARK.findall(str(piece)))

    def _keeps_answer(self, answer, spelling=None):
        return self._keeps(answer, [self._question, answer], spelling=spelling)

    def _find_spelling(self):
        """Finds how the template wants an answer written. It gets arguments as text only if it fails on objects."""
        reasoning_key = "thinking" if "message.thinking" in self.source else "reasoning_content"
        call = self._maker.answer(Shape(has_text=False, calls=1))
        for arguments_as_text, no_text in itertools.product([False, True], ["", None]):
            spelling = Spelling(no_text, arguments_as_text, reasoning_key)
            if self._keeps_answer(call, spelling):
                return spelling
        return Spelling(no_text="", reasoning_key=reasoning_key)

    def _holds(self, shape):
        answer = self._maker.answer(shape)
        if shape.calls > 1 and not self._holds(replace(shape, calls=1)):
            return False
        if shape.reasoning_in and self._prompt.rstrip().endswith("</think>"):
            return False  # The prompt has switched reasoning off, as DeepSeek V3.1's does.
        if shape.reasoning_in == "tags" and self.spelling.reasoning_key == "thinking":
            return False  # gpt-oss has channels in place of tags, and the rule does not say what tags mean there.
        if shape.reasoning_in and self._needs_reasoning_put_back():
            return self._keeps(replace(answer, reasoning=""), [self._question, answer])
        return self._keeps_answer(answer)

    def _needs_reasoning_put_back(self):
        tagged = self._maker.answer(Shape(reasoning_in="tags"))
        return bool(OPEN_THINK_BLOCK.search(self._prompt)) or not self._keeps_answer(tagged)


def _write_tokenizer(folder, tokenizer_json, settings, chat_template):
    engine = Tokenizer.from_str(tokenizer_json)
    for token in settings["added_tokens"]:
        engine.add_tokens([AddedToken(token["content"], special=token["special"], normalized=False)])
    engine.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": settings["bos_token"],
        "eos_token": settings["eos_token"],
        "chat_template": chat_template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
