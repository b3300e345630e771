"""What PEFT writes gives the model that PEFT loads, or is refused by name."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from entrypoint.cli import main
from tests.support.adapters import IDS, edit_adapter_config, write_adapter
from tests.support.families import write_family
from tests.support.published import write_json, write_model, write_tokenizer
from trainer.config.schema import ModelConfig
from trainer.errors import InputError
from trainer.model.hf_config import resolve_shape
from trainer.tools.inference import load_model

BOTH = ["embed_tokens", "lm_head"]
KINDS = {
    "plain": {},
    "default targets": {"target_modules": None, "task_type": None, "lora_dropout": 0.1, "bias": "all"},
    "rslora": {"use_rslora": True, "init_lora_weights": "gaussian"},
    "patterns": {
        "rank_pattern": {"^model.layers.1.mlp.up_proj": 1, "up_proj": 2, "layers.0.*k_proj": 6},
        "alpha_pattern": {"o_proj": 11, "proj": 99},
    },
    "one layer": {"target_modules": ["q_proj", "model.layers.1.mlp.up_proj"], "layers_to_transform": 0},
    "listed layers": {"target_modules": ["q_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    "an expression": {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["v_proj"]},
    "saved blocks": {"target_modules": ["q_proj"], "modules_to_save": ["norm", "input_layernorm", "mlp"]},
    "saved ends": {"modules_to_save": BOTH},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "adapted ends": {"target_modules": ["q_proj", *BOTH]},
    "adapted embedding": {"target_modules": ["embed_tokens"]},
    "adapted head": {"target_modules": ["lm_head"]},
    "adapted and tied": {"target_modules": BOTH, "ensure_weight_tying": True},
    "new tokens": {"vocab_size": 264},
    "new tokens, saved": {"vocab_size": 264, "modules_to_save": BOTH},
    "new tokens, saved head": {"vocab_size": 264, "modules_to_save": ["lm_head"]},
    "new tokens, tied": {"vocab_size": 264, "modules_to_save": BOTH, "ensure_weight_tying": True},
    "new tokens, adapted": {"vocab_size": 264, "target_modules": BOTH},
}


def our_logits(folder, **overrides):
    shape = resolve_shape(ModelConfig(init_from=folder, overrides=overrides))
    model = load_model(shape, Path(folder), IDS.shape[1], True, "fp32")
    return (model.hidden_states(IDS) @ model.head.T).transpose(0, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_pefts_logits(kind, tied):
    if "ensure_weight_tying" in KINDS[kind] and not hasattr(peft.LoraConfig, "ensure_weight_tying"):
        pytest.skip("this PEFT has no ensure_weight_tying")
    base = write_model("base", tie_word_embeddings=tied)
    write_adapter("adapter", **KINDS[kind])
    base.resize_token_embeddings(KINDS[kind].get("vocab_size"))
    expected = peft.PeftModel.from_pretrained(base, "adapter").eval()
    torch.testing.assert_close(our_logits("adapter"), expected(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", {}),
        ("qwen2", {"bias": "all", "target_modules": ["q_proj"]}),
        ("qwen2", {"bias": "lora_only", "target_modules": r".*[kv]_proj.*"}),
        ("qwen2", {"target_modules": ["q_proj"], "modules_to_save": ["v_proj"]}),
        ("qwen3", {"modules_to_save": ["q_norm"]}),
    ],
)
def test_an_adapter_of_another_family_gives_pefts_logits_with_its_biases_and_norms(model_type, settings):
    base = write_family(model_type)
    write_adapter("adapter", **settings)
    expected = peft.PeftModel.from_pretrained(base, "adapter").eval()
    torch.testing.assert_close(our_logits("adapter"), expected(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 loads the base that the adapter names")
def test_an_adapter_beside_a_model_applies_to_that_model_as_in_transformers():
    write_model("base")
    write_adapter("adapter")
    alone = write_model("both", seed=1)
    shutil.copytree("adapter", "both", dirs_exist_ok=True)
    expected = AutoModelForCausalLM.from_pretrained("both")(IDS).logits
    torch.testing.assert_close(our_logits("both"), expected, rtol=0, atol=1e-4)
    assert (expected - alone(IDS).logits).abs().max() > 0.1


def test_another_trainers_configs_beside_an_adapter_do_not_hide_it():
    write_model("base")
    expected = write_adapter("adapter")(IDS).logits
    Path("adapter/config.yaml").write_text("epochs: 3")
    torch.testing.assert_close(our_logits("adapter"), expected, rtol=0, atol=1e-4)
    shutil.copy("base/config.json", "adapter")
    torch.testing.assert_close(our_logits("adapter"), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora in .* not implemented"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"a_later_variant": {"on": True}}, "a_later_variant"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"base_model_name_or_path": "owner/model", "revision": "v2"}, "revision"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/moved/base"}, "base_model_name_or_path in .* does not exist"),
        ({"base_model_name_or_path": "adapter"}, "holds an adapter too"),
        ({"r": 4}, r"lora_A.weight has the shape \[3, 16\]"),
        ({"r": 0}, "r in "),
        ({"target_modules": ["q_proj"]}, "holds .*down_proj.lora_A.weight"),
        ({"target_modules": "("}, "target_modules in .* regular expression"),
        ({"modules_to_save": ["lm_head"]}, "has no .*lm_head.weight, which modules_to_save"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(changes, message):
    write_model("base")
    write_adapter("adapter")
    edit_adapter_config("adapter", **changes)
    with pytest.raises(InputError, match=message):
        our_logits("adapter")


def test_a_missing_factor_a_pickle_and_a_forced_tie_are_refused():
    write_model("base", tie_word_embeddings=True)
    write_adapter("adapter", modules_to_save=["lm_head"])
    with pytest.raises(InputError, match="makes the head differ"):
        our_logits("adapter", tie_word_embeddings=True)
    path = Path("adapter/adapter_model.safetensors")
    save_file({name: values for name, values in load_file(path).items() if "1.mlp.up_proj" not in name}, path)
    with pytest.raises(InputError, match="has no .*1.mlp.up_proj.lora_A"):
        our_logits("adapter")
    path.rename("adapter/adapter_model.bin")
    with pytest.raises(InputError, match="adapter_model.bin is not read"):
        our_logits("adapter")


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_generate_takes_from_the_base_what_the_adapters_folder_lacks(has_tokenizer, capsys):
    write_model("base")
    engine = write_tokenizer("base")
    adapted = write_adapter("adapter")
    if has_tokenizer:
        engine = write_tokenizer("adapter", reverse=True)
    prompt = torch.tensor([engine.encode("Hi").ids])
    ids = adapted.generate(prompt, max_new_tokens=8, do_sample=False)[0].tolist()
    write_json("base/generation_config.json", {"eos_token_id": ids[6]})
    expected = engine.decode(ids[: ids.index(ids[6], 2)])

    Path("base").rename("moved")
    assert main(["generate", "adapter", "--base=moved", "--prompt=Hi", "--temperature=0", "--max-tokens=8"]) == 0
    assert capsys.readouterr().out == expected + "\n"


def test_plan_knows_the_vocabulary_that_an_adapter_brings(capsys):
    write_model("base")
    adapted = write_adapter("adapter", vocab_size=264)
    assert main(["plan", "--config=tiny", "model.init_from=adapter", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["model"]["vocab_size"] == adapted.config.vocab_size == 264
