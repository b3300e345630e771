"""Random conversations, and small tokenizers that are trained on their words.

Each piece of a conversation holds a mark of its own, such as #12#, by which a test finds it in any rendering.
"""

import functools
import itertools
import json
import random
import re
import string
from dataclasses import dataclass, field

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

MARK = re.compile(r"#\d+#")
_WORDS = ["the", "The", "rain", "falls", "on", "user", "assistant", "42", "it's", "café", "สวัสดี", "日本", "🙂", "a<b"]
_WORDS += ['"so"', "{{ 7 }}", "back\\slash", "end.", "one\ntwo", "far\n\napart"]
_EDGES = ["", "", "", "", "", " ", "  ", "\n", "\n\n", " \n", "\n "]
_TAG_STYLES = ["<think>\n{}\n</think>\n\n", "<think>{}</think>"]


@dataclass(frozen=True)
class Shape:
    """What an answer consists of."""

    has_text: bool = True
    calls: int = 0
    reasoning_in: str | None = None  # "field" or "tags".


SHAPES = [
    Shape(has_text, calls, reasoning_in)
    for has_text, calls, reasoning_in in itertools.product([True, False], [0, 1, 2], [None, "field", "tags"])
    if has_text or calls
]


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict

    def written(self, as_text):
        arguments = json.dumps(self.arguments, ensure_ascii=False) if as_text else self.arguments
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


@dataclass(frozen=True)
class Spelling:
    """The choices that there are in writing an answer as a message."""

    no_text: str | None = None  # The content of an answer that has only calls.
    arguments_as_text: bool = False
    reasoning_key: str = "reasoning_content"


@dataclass(frozen=True)
class Answer:
    text: str = ""
    calls: tuple[Call, ...] = ()
    reasoning: str = ""
    tag_style: str | None = None  # Without one, the reasoning goes in a field.
    is_learnt: bool = True

    def marks(self):
        return MARK.findall(f"{self.reasoning} {self.text} {self.calls}")

    def message(self, spelling):
        message = {"role": "assistant", "content": self.text or spelling.no_text}
        if self.reasoning and self.tag_style:
            message["content"] = self.tag_style.format(self.reasoning) + self.text
        elif self.reasoning:
            message[spelling.reasoning_key] = self.reasoning
        if self.calls:
            message["tool_calls"] = [call.written(spelling.arguments_as_text) for call in self.calls]
        return message


@dataclass
class Chat:
    turns: list  # An Answer, or any other message as a dict.
    tools: list | None = None
    spelling: Spelling = field(default_factory=Spelling)  # That of its record.

    def learnt_places(self):
        return [place for place, turn in enumerate(self.turns) if isinstance(turn, Answer) and turn.is_learnt]

    def record(self):
        """Returns it in OpenAI's format."""
        messages = []
        for turn in self.turns:
            if not isinstance(turn, Answer):
                messages.append(turn)
            elif turn.is_learnt:
                messages.append(turn.message(self.spelling))
            else:
                messages.append(turn.message(self.spelling) | {"weight": 0})
        return {"messages": messages, "tools": self.tools} if self.tools else {"messages": messages}


class ChatMaker:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._numbers = itertools.count(1)

    def words(self):
        words = self._random.choices(_WORDS, k=self._random.randint(1, 3))
        words.insert(self._random.randint(0, len(words)), f"#{next(self._numbers)}#")
        return " ".join(words)

    def text(self):
        """Returns words that may have spaces or line breaks around them."""
        return self._random.choice(_EDGES) + self.words() + self._random.choice(_EDGES)

    def system(self):
        return {"role": "system", "content": self.text()}

    def question(self):
        return {"role": "user", "content": self.text()}

    def tools(self):
        parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
        function = {"name": "look_up", "description": self.words(), "parameters": parameters}
        return [{"type": "function", "function": function}]

    def answer(self, shape, is_learnt=True):
        return Answer(
            reasoning=self.words() if shape.reasoning_in else "",
            tag_style=self._random.choice(_TAG_STYLES) if shape.reasoning_in == "tags" else None,
            text=self.text() if shape.has_text else "",
            calls=tuple(self._call() for _ in range(shape.calls)),
            is_learnt=is_learnt,
        )

    def chat(self, template, answers, is_agent_trace=False):
        """Returns a conversation that the template can hold. An agent's trace has one question, and then calls."""
        may_call = is_agent_trace or self._chance(0.5)
        reasoning_in = self._random.choice([{None}, {None}, {"field"}, {"tags"}, {None, "field", "tags"}])
        shapes = [shape for shape in template.shapes if shape.reasoning_in in reasoning_in]
        shapes = shapes or [shape for shape in template.shapes if not shape.reasoning_in]
        replies = [shape for shape in shapes if not shape.calls]
        calls = [shape for shape in shapes if shape.calls and may_call]
        surely_learnt = self._random.randrange(answers)

        turns = [self.system()] if template.holds_system and self._chance(0.5) else []
        called = ()
        for number in range(answers):
            turns += [self._result(call) for call in called] or [self.question()]
            wants_call = number < answers - 1 if is_agent_trace else self._chance(0.4)
            shape = self._random.choice(calls if calls and wants_call else replies)
            answer = self.answer(shape, is_learnt=number == surely_learnt or self._chance(0.85))
            turns.append(answer)
            called = answer.calls

        tools = self.tools() if may_call and template.holds_tools else None
        spelling = Spelling(no_text=self._random.choice([None, ""]), arguments_as_text=self._chance(0.5))
        return Chat(turns, tools, spelling)

    def _call(self):
        arguments = {"query": self.words(), "limit": self._random.choice([3, 0.5, True, None, ["é", {"b": 1}]])}
        return Call(f"id{next(self._numbers):07}", "look_up", arguments)

    def _result(self, call):
        return {"role": "tool", "tool_call_id": call.id, "content": self.text()}

    def _chance(self, probability):
        return self._random.random() < probability


def _training_text():
    maker = ChatMaker(seed=0)
    frames = itertools.cycle(["assistant\n{}", "user\n\n{}\n\n\n", "bot\n{}    ", json.dumps(maker.tools()[0]) + "{}"])
    return [next(frames).replace("{}", maker.text()) for _ in range(400)]


@functools.cache
def byte_level_tokenizer():
    """Returns the JSON of one that splits text as GPT-2's does."""
    engine = Tokenizer(models.BPE())
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=450, initial_alphabet=alphabet, show_progress=False)
    engine.train_from_iterator(_training_text(), trainer)
    return engine.to_str()


@functools.cache
def metaspace_tokenizer():
    """Returns the JSON of one like SentencePiece's: it puts a space before a text, and falls back on bytes."""
    engine = Tokenizer(models.BPE(byte_fallback=True))
    engine.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=list(string.printable), show_progress=False)
    engine.train_from_iterator(_training_text(), trainer)
    engine.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    # The decoder keeps a leading space, so that a test sees one that has been put before an answer.
    engine.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    definition = json.loads(engine.to_str())
    vocabulary = definition["model"]["vocab"]
    for byte in range(256):
        vocabulary[f"<0x{byte:02X}>"] = len(vocabulary)
    return json.dumps(definition)
