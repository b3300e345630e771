"""transformers gives text the ids on which it was trained, and a server stops where the answers ended."""

import json
from pathlib import Path

import pytest
from tokenizers import models, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from entrypoint.cli import main
from tests.support.arrow import save_columns
from tests.support.published import (
    BEGIN,
    END,
    TEMPLATE,
    TURN,
    write_chat_model,
    write_json,
    write_model,
    write_tokenizer,
)
from tests.trainer.prepare.test_prepare import prepare
from tests.trainer.tokens.test_conversion import train_sentencepiece
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.tokens.tokenizer import load_tokenizer

CHAT = [
    {"role": "user", "content": " Do this!!\n\n1. Row"},
    {"role": "assistant", "content": "Done."},
    {"role": "user", "content": " the type"},
    {"role": "assistant", "content": "Also done.", "name": "Ann"},
]
EACH = "{% for m in messages %}{{ m.role }}: {{ m.content }}"
ENDS_WITH_TURN = EACH + TURN + "\n{% endfor %}"


@pytest.fixture
def fine_tune(train):
    def fine_tune(*settings):
        for steps in (1, 2):
            length = ["data.val_path=", "data.seq_len=128", f"train.max_steps={steps}"]
            train("model.init_from=model", "data.path=tokens", *length, *settings)
        assert main(["export", "run", "--out=export"]) == 0
        return AutoTokenizer.from_pretrained("export")

    return fine_tune


def prepare_chat(template=None, tokenizer="model", out="tokens"):
    write_json("chat.jsonl", {"messages": CHAT})
    Path("chat.jinja").write_text(template or "")
    return prepare("chat.jsonl", *["--chat-template=chat.jinja"] * bool(template), tokenizer=tokenizer, out=out)


def write_base():
    write_tokenizer("model", [BEGIN, END, TURN], bos_token=BEGIN, eos_token=END)
    write_model("model")


def assert_stops_at(token):
    """vLLM reads the tokenizer and the generation config. llama.cpp reads the tokenizer, and else config.json."""
    tokenizer = AutoTokenizer.from_pretrained("export")
    assert tokenizer.eos_token == token
    added = json.loads(Path("export/tokenizer.json").read_text())["added_tokens"]
    assert token in [each["content"] for each in added]
    for config in (AutoConfig.from_pretrained("export"), GenerationConfig.from_pretrained("export")):
        ends = config.eos_token_id
        assert tokenizer.eos_token_id in (ends if isinstance(ends, list) else [ends])


@pytest.mark.parametrize("kind", ["digits", "Qwen2", "a space in front", "a word pads", "a token strips", "Llama 2"])
def test_a_conversation_keeps_its_ids(fine_tune, kind):
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": BEGIN, "eos_token": END, "unk_token": END}
    engine = write_tokenizer("model")
    engine.model = models.BPE(engine.get_vocab() | {"ĊĊ": 258, "!!": 259}, [("Ċ", "Ċ"), ("!", "!")])
    if kind == "digits":
        engine.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), engine.pre_tokenizer])
    if kind == "a space in front":
        engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    engine.save("model/tokenizer.json")
    if kind == "Llama 2":
        train_sentencepiece(model_type="bpe", normalization_rule_name="identity", remove_extra_whitespaces=False)
        Path("model/tokenizer.json").write_text(load_tokenizer("tokenizer.model").definition)
        settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "legacy": False}
    settings |= {
        "Qwen2": {"tokenizer_class": "Qwen2Tokenizer"},
        "a word pads": {"pad_token": "!"},
        "a token strips": {"added_tokens_decoder": {"257": {"content": END, "special": True, "rstrip": True}}},
    }.get(kind, {})
    template = EACH + "{{ eos_token }}\n{% endfor %}"
    write_json("model/tokenizer_config.json", settings | {"chat_template": template})
    write_model("model", vocab_size=700)
    trained = prepare_chat()
    assert fine_tune().apply_chat_template(CHAT, return_dict=False) == trained


@pytest.mark.parametrize("template", [ENDS_WITH_TURN, "\n" + ENDS_WITH_TURN + "{{ eos_token }}"])
def test_the_token_that_ends_a_turn_is_named_everywhere(fine_tune, template):
    write_base()
    trained = prepare_chat(template)
    base = AutoTokenizer.from_pretrained("model")
    assert base.apply_chat_template(CHAT, chat_template=template, return_dict=False) == trained
    assert fine_tune().apply_chat_template(CHAT, return_dict=False) == trained
    assert_stops_at(TURN)
    assert load_tokenizer("export").end_token == END  # That of a document.
    assert prepare_chat(tokenizer="export", out="again") == trained


def test_also_in_the_export_of_a_run_that_kept_it_only_in_its_generation_config(fine_tune, monkeypatch):
    write_base()
    prepare_chat(ENDS_WITH_TURN)
    monkeypatch.setattr("trainer.model_tokenizer.choice._naming_answers_end", lambda tokenizer, *_: tokenizer)
    fine_tune()
    assert_stops_at(TURN)


def test_also_for_examples_that_came_as_ids(fine_tune):
    write_base()
    save_columns("tokens", input_ids=[[256, 5, 6, 7, 258, 9]] * 6, labels=[[-100, -100, 6, 7, 258, 9]] * 6)
    fine_tune()
    assert_stops_at(TURN)


def test_masked_documents_leave_a_chat_model_its_turns_token(fine_tune):
    write_chat_model("model")
    save_columns("tokens", input_ids=[[256, 5, 6, 257, 259]] * 6, attention_mask=[[1, 1, 1, 1, 0]] * 6)
    assert fine_tune().chat_template == TEMPLATE
    assert_stops_at(TURN)


def test_the_examples_tokenizer_goes_out_although_text_by_the_bases_comes_first(fine_tune):
    write_tokenizer("model", bos_token=BEGIN, eos_token=END)
    write_model("model")
    write_tokenizer("with-turn", [BEGIN, END, TURN], bos_token=BEGIN, eos_token=END)
    Path("a.txt").write_text("Plain text. " * 30)
    prepare("a.txt", tokenizer="model", out="text")
    trained = prepare_chat(ENDS_WITH_TURN, tokenizer="with-turn")
    assert fine_tune("data.path=[text, tokens]").apply_chat_template(CHAT, return_dict=False) == trained
    assert_stops_at(TURN)


@pytest.mark.parametrize("ending", ["\n{% endfor %}", "{% endfor %}{{ eos_token }}"], ids=["none", "only the last"])
def test_a_template_that_ends_an_answer_with_no_token_gets_the_end_token(fine_tune, ending, capsys):
    write_base()
    trained = prepare_chat(EACH + ending)
    for flags in ([], ["--chat-template=chat.jinja"]):  # Finished files are recognised.
        assert prepare("chat.jsonl", *flags, tokenizer="model", out="tokens") == trained
    assert "warning" not in capsys.readouterr().err
    source, tokenizer = Source("tokens", "tokens"), fine_tune()
    counted = source.read(0, source.length)[source.counted(0, source.length)]
    # These templates have no generation prompt, so the model must write its own header.
    assert tokenizer.decode(counted) == f"assistant: Done.{END}assistant: Also done.{END}" and trained.count(257) == 2
    prompt = tokenizer.apply_chat_template(CHAT[:-1], add_generation_prompt=True, return_dict=False)
    assert trained[: len(prompt)] == prompt
    assert tokenizer.apply_chat_template(CHAT, return_dict=False) == trained
    assert_stops_at(END)


def test_an_end_token_that_the_vocabulary_holds_as_a_word_is_one_token_in_a_conversation(fine_tune):
    engine = write_tokenizer("model", special=[], eos_token="<|endoftext|>")
    engine.model = models.BPE(engine.get_vocab() | {"<|endoftext|>": 256}, [])
    engine.save("model/tokenizer.json")
    write_model("model", eos_token_id=256)
    trained = prepare_chat(TEMPLATE)
    assert (
        AutoTokenizer.from_pretrained("model").apply_chat_template(CHAT, chat_template=TEMPLATE, return_dict=False)
        == trained
    )
    assert fine_tune().apply_chat_template(CHAT, return_dict=False) == trained
    assert_stops_at("<|endoftext|>")


def test_examples_mix_only_in_one_chat_format(fine_tune):
    write_base()
    prepare_chat(ENDS_WITH_TURN)
    prepare_chat(TEMPLATE, out="other")
    prepare_chat("{# The same. #}" + ENDS_WITH_TURN, out="same")
    with pytest.raises(InputError, match="different chat templates"):
        fine_tune("data.path=[tokens, other]")
    assert fine_tune("data.path=[tokens, same]").eos_token == TURN
