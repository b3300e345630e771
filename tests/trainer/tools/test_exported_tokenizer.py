"""What came in with a model or a tokenizer goes out with the export. transformers reads both sides."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrypoint.cli import main
from tests.support.in_process import train_here, without_data_checks
from tests.support.published import (
    BEGIN,
    END,
    PAD,
    TEMPLATE,
    TURN,
    write_chat_model,
    write_json,
    write_model,
    write_tokenizer,
)
from tests.support.small import write_tokens
from tests.trainer.prepare.test_prepare import prepare
from tests.trainer.tokens.test_conversion import train_sentencepiece
from tests.trainer.tokens.test_folders import version_5
from trainer.errors import InputError
from trainer.tokens.tokenizer import load_tokenizer

CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
TEXT = "The ferry leaves at dawn. " * 9


def tokens_by(tokenizer, *flags, out="tokens"):
    Path("a.txt").write_text(TEXT)
    return prepare("a.txt", *flags, tokenizer=tokenizer, out=out)


def train(*settings, steps=1):
    small = ["run.dir=run", "data.path=tokens", "data.seq_len=8", "data.val_fraction=0", "train.global_batch_size=4"]
    train_here("tiny", *small, f"train.max_steps={steps}", *settings)


def export(*flags, out="out"):
    assert main(["export", "run", f"--out={out}", *flags]) == 0
    return Path(out)


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    "data_by", ["the model's tokenizer", "the base model's", "one with more words", "another tool"]
)
def test_a_continued_chat_model_still_chats_also_after_a_resume_without_its_folder(data_by):
    write_chat_model("chat")
    write_tokenizer("base", [BEGIN, END, "<|reserved|>"], bos_token=BEGIN, eos_token=END)
    write_tokenizer("more", [BEGIN, END, TURN, PAD], words=["ferry"])
    ids = tokens_by({"the base model's": "base", "one with more words": "more"}.get(data_by, "chat"))
    if data_by == "another tool":
        for name in ("manifest.json", "tokenizer.json", "tokenizer_config.json"):
            Path("tokens", name).unlink()
    settings = ["model.init_from=chat", f"model.overrides.vocab_size={260 + (data_by == 'one with more words')}"]
    train(*settings)
    Path("chat").rename("original")
    train(*settings, steps=2)
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in ("original", export()))
    assert after.apply_chat_template(CHAT, return_dict=False) == before.apply_chat_template(CHAT, return_dict=False)
    assert after.special_tokens_map == before.special_tokens_map and after(TEXT).input_ids == ids[:-1]
    assert read("out/generation_config.json") == read("original/generation_config.json")
    config = AutoModelForCausalLM.from_pretrained("out").config
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (256, [257, 258], 259)


def test_templates_in_files_of_their_own_go_out_and_so_does_a_run_that_began_from_a_run():
    write_chat_model("chat")
    Path("chat/additional_chat_templates").mkdir()
    Path("chat/additional_chat_templates/tool_use.jinja").write_text("tools")
    Path("chat/chat_template.jinja").write_text("newer")
    tokens_by("chat")
    train("model.init_from=chat", "run.dir=parent")
    train("model.init_from=parent")
    assert AutoTokenizer.from_pretrained(export()).chat_template == {"default": "newer", "tool_use": "tools"}
    assert read("out/generation_config.json")["top_p"] == 0.9


def test_a_tokenizer_model_goes_out_and_is_pruned_with_its_checkpoint():
    peer = train_sentencepiece(model_type="bpe", normalization_rule_name="identity", remove_extra_whitespaces=False)
    tokens_by("tokenizer.model")
    write_model("model", vocab_size=700, bos_token_id=1, eos_token_id=2)
    train("model.init_from=model", "checkpoint.every_steps=1", "checkpoint.keep=1", steps=3)
    assert (export() / "tokenizer.model").read_bytes() == Path("tokenizer.model").read_bytes()
    assert AutoTokenizer.from_pretrained("out")(TEXT).input_ids == peer.encode(TEXT, add_bos=True)
    assert not Path("run/checkpoints/step-00000001").exists()


@pytest.mark.parametrize("flags", [[], ["--begin-token=none"], [f"--begin-token={TURN}"]])
@pytest.mark.parametrize("around", [None, f"{BEGIN} $A {END}"])
def test_a_prompt_is_encoded_as_the_documents_began_with_no_leftover_settings(around, flags):
    leftovers = {"max_length": 4, "add_eos_token": True, "auto_map": {"AutoTokenizer": ["a.B", None]}}
    engine = write_tokenizer("t", [BEGIN, END, TURN], around=around, bos_token=BEGIN, eos_token=END, **leftovers)
    engine.enable_truncation(4)
    engine.enable_padding(length=999)
    engine.save("t/tokenizer.json")
    ids = tokens_by("t", *flags)
    train("model.overrides.vocab_size=259", "data.tokenizer=t")
    assert AutoTokenizer.from_pretrained(export())(TEXT).input_ids == ids[:-1]
    assert type(engine).from_file("out/tokenizer.json").encode(TEXT).ids == ids[:-1]
    assert not read("out/tokenizer_config.json").keys() & leftovers.keys()
    # The export is still the data's tokenizer.
    assert tokens_by("out", out="more") == ids
    train("model.init_from=out", "data.path=[tokens, more]", "data.tokenizer=out", "run.dir=next")


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_every_id_in_the_config_exists(with_tokenizer):
    tokens_by("bytes")
    if not with_tokenizer:
        Path("tokens/tokenizer.json").unlink()
    train("model.overrides={bos_token_id: 128000, eos_token_id: [2, 128001], pad_token_id: 128004}")
    config = read(export() / "config.json")
    expected = (256, 257, None) if with_tokenizer else (None, 2, None)
    assert (config["bos_token_id"], config["eos_token_id"], config["pad_token_id"]) == expected


@pytest.mark.parametrize("case", ["it needs 302 ids", "holds ids that it lacks"])
def test_a_tokenizer_that_cannot_belong_to_the_weights_has_to_be_asked_for(case, capsys):
    write_tokenizer("tokens", words=[f"word{number}" for number in range(44 * ("302" in case))])
    write_tokens("tokens/other", list(range(280)))
    settings = ["model.overrides.vocab_size=280"]
    train(*settings)
    train(*settings, steps=2)
    capsys.readouterr()
    assert not list(export().glob("tokenizer*")) and case in capsys.readouterr().err
    assert (export("--tokenizer=tokens", out="asked") / "tokenizer.json").exists()


def test_a_stray_tokenizer_beside_the_data_does_not_replace_the_models():
    write_chat_model("chat")
    write_tokenizer("tokens", words=[f"word{number}" for number in range(99)])
    write_tokens("tokens/other", list(range(256)))
    train("model.init_from=chat")
    assert AutoTokenizer.from_pretrained(export()).chat_template == TEMPLATE


def test_a_chat_models_begin_id_is_not_taken_for_another_tokenizers(capsys):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    write_tokenizer("chat", special, bos_token=special[1], eos_token=special[2], chat_template=TEMPLATE)
    write_model("chat", bos_token_id=257, eos_token_id=258)
    tokens_by("chat")
    assert main(["doctor", "--config=tiny", "model.init_from=chat", "data.path=tokens", "data.seq_len=8"]) == 0
    assert "own tokenizer" not in capsys.readouterr().out


@pytest.mark.parametrize("ends_in", ["generation_config.json", "config.json"])
def test_generate_stops_where_transformers_does(ends_in, capsys):
    model, prompt = write_chat_model("chat"), f"Hi{TURN}"
    tokenizer = AutoTokenizer.from_pretrained("chat")
    ids = torch.tensor([tokenizer(prompt).input_ids])
    unstopped = model.generate(ids, max_new_tokens=12, min_new_tokens=12, do_sample=False)[0].tolist()
    if ends_in == "config.json":
        Path("chat/generation_config.json").unlink()
    write_json(f"chat/{ends_in}", read(f"chat/{ends_in}") | {"eos_token_id": [257, unstopped[-6]]})
    expected = AutoModelForCausalLM.from_pretrained("chat").generate(ids, max_new_tokens=12, do_sample=False)[0]
    assert len(ids[0]) + 1 < len(expected) < len(unstopped)
    tokens_by("chat")
    train("model.init_from=chat", steps=0)
    for origin in ("chat", "run", str(export())):
        capsys.readouterr()
        assert main(["generate", origin, f"--prompt={prompt}", "--temperature=0", "--max-tokens=12"]) == 0
        assert capsys.readouterr().out == tokenizer.decode(expected[:-1], skip_special_tokens=True) + "\n"


def chat_ids(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, return_dict=False)


@version_5
def test_a_llama_2_chat_model_keeps_its_prompts_ids_and_a_pad_token_beyond_its_weights():
    train_sentencepiece(model_type="bpe", normalization_rule_name="identity", remove_extra_whitespaces=False)
    write_model("chat", vocab_size=700, bos_token_id=1, eos_token_id=2)
    write_json("chat/config.json", read("chat/config.json") | {"pad_token_id": -1})
    Path("chat/tokenizer.json").write_text(load_tokenizer("tokenizer.model").definition)
    added = {"2": {"content": "</s>", "special": True, "rstrip": True}, "700": {"content": "<pad>", "special": False}}
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}
    write_json("chat/tokenizer_config.json", settings | {"chat_template": TEMPLATE, "added_tokens_decoder": added})
    ids = tokens_by("chat")
    train("model.init_from=chat")
    assert chat_ids(export()) == chat_ids("chat") and AutoTokenizer.from_pretrained("out")(TEXT).input_ids == ids[:-1]


def test_reserved_tokens_that_the_data_has_renamed_for_a_template_go_out_renamed():
    write_tokenizer("base", [BEGIN, END, "<|reserved|>"], bos_token=BEGIN, eos_token=END)
    write_model("base")
    write_tokenizer("t", [BEGIN, END, TURN], bos_token=BEGIN, eos_token=TURN, chat_template=TEMPLATE)
    tokens_by("t")
    train("model.init_from=base")
    assert chat_ids(export()) == chat_ids("t") == chat_ids(export("--tokenizer=base", out="asked"))


def test_new_words_must_not_move_special_tokens_and_in_a_stored_run_the_end_ids_follow_them():
    write_chat_model("chat")
    definition = read("chat/tokenizer.json")
    definition["model"] |= {"merges": [["T", "h"], ["e", "r"], ["r", "y"], ["a", "t"]]}
    definition["model"]["vocab"] |= {"Th": 256, "er": 257, "ry": 258, "at": 259}
    definition |= {"added_tokens": [token | {"id": token["id"] + 4} for token in definition["added_tokens"]]}
    Path("t").mkdir()
    write_json("t/tokenizer.json", definition | {"post_processor": None})
    tokens_by("t")
    settings = ["model.init_from=chat", "model.overrides.vocab_size=264"]
    with pytest.raises(InputError, match="the id 260, where the model has 256"):
        train(*settings)
    with without_data_checks():
        train(*settings)
    train(*settings, steps=2)
    assert read(export() / "generation_config.json")["eos_token_id"] == [261, 262]
    assert (read("out/config.json")["eos_token_id"], read("out/config.json")["pad_token_id"]) == ([261, 262], None)


def test_an_end_token_that_is_given_to_an_export_later_counts():
    tokens_by("bytes")
    train()
    tokenizer = AutoTokenizer.from_pretrained(export())
    tokenizer.add_special_tokens({"eos_token": "<eod>"})
    tokenizer.save_pretrained("out")
    assert load_tokenizer("out").end_token == "<eod>"
