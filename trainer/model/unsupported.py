"""Refuses a config that asks for what the model does not implement, and names the feature."""

from typing import Any

from trainer.config.values import is_null, read_value
from trainer.errors import InputError
from trainer.model.families import FAMILIES
from trainer.model.family import FULL_ATTENTION, SLIDING_ATTENTION, Family

# Keys that change what a model computes, each with the value that changes nothing. A family that does not read one of
# them must have that value, or none.
NEUTRAL: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "partial_rotary_factor": 1.0,
    "is_causal": True,
    "rope_interleaved": False,
    "use_mrope": False,
    "use_sliding_window": False,
    "sliding_window": None,
    "no_rope_layers": None,
    "embedding_multiplier": 1.0,
    "attention_multiplier": None,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "dual_chunk_attention_config": None,
    "per_layer_config": None,
    "quantization_config": None,
}
# A config has one of these features if it sets any of the feature's keys.
_FEATURES_BY_KEY = {
    "a mixture of experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "linear attention": ("linear_num_value_heads", "linear_attn_config"),
    "state-space layers": ("state_size", "mamba_d_state", "ssm_state_size"),
    "latent attention": ("kv_lora_rank",),
    "an image encoder": ("vision_config",),
    "an audio encoder": ("audio_config",),
    "an encoder and a decoder": ("is_encoder_decoder",),
    "soft-capped logits": ("attn_logit_softcapping", "final_logit_softcapping"),
}
# No key shows these, so the table has the values of model_type.
_FEATURES_BY_NAME = {
    "GELU, and norms that scale by one plus their weight": "gemma gemma2 gemma3 gemma3_text",
    "norms after attention and the feed-forward layer": "olmo2 olmo3 exaone4",
    "weights that are stored fused": "phi3 glm glm4",
    "LayerNorm": "bloom cohere cohere2 falcon gpt2 gpt_neo gpt_neox gptj mpt nemotron olmo opt phi stablelm starcoder2",
    "convolutions": "lfm2",
    "queries that are scaled by their position": "ministral3",
    "attention in both directions": "bert distilbert modernbert roberta xlm-roberta",
}


def family_of(content: dict[str, Any], source: str) -> str:
    """Returns a config's `model_type`, once that is known to be implemented. A config with none is Llama's."""
    model_type = _model_type(content, source)
    lacking = _features_by_key(content)
    if model_type in FAMILIES and not lacking:
        return model_type

    lacking += [feature for feature, names in _FEATURES_BY_NAME.items() if model_type in names.split()]
    problem = f"model_type in {source} is {model_type!r}, which is not implemented."
    if lacking:
        problem = f"{source} (model_type {model_type}) needs what the trainer lacks: {'; '.join(lacking)}."
    raise InputError(f"{problem} The trainer takes dense models of the types {', '.join(FAMILIES)}.")


def refuse_unread_keys(content: dict[str, Any], family: Family, source: str) -> None:
    """Refuses a key that would change the result, and that the family does not read."""
    for key, neutral in NEUTRAL.items():
        value = content.get(key)
        if key in family.defaults or is_null(value):
            continue
        if not _is_neutral(f"{key} in {source}", value, neutral):
            raise InputError(
                f"{key} in {source} is {value!r}, which is not implemented for {family.architecture}. "
                f"If the weights do not depend on that key, set model.overrides.{key}=null."
            )

    implemented = [FULL_ATTENTION, SLIDING_ATTENTION] if "layer_types" in family.defaults else [FULL_ATTENTION]
    layer_types = read_value(f"layer_types in {source}", content.get("layer_types"), tuple[str, ...] | None)
    for layer_type in layer_types or ():
        if layer_type not in implemented:
            raise InputError(
                f"layer_types in {source} has {layer_type}, which is not implemented for {family.architecture}."
            )


def _is_neutral(name: str, value: Any, neutral: Any) -> bool:
    if neutral is None:
        return not value
    return read_value(name, value, type(neutral)) == neutral


def _model_type(content: dict[str, Any], source: str) -> str:
    if not is_null(content.get("model_type")):
        return read_value(f"model_type in {source}", content["model_type"], str)
    architectures = content.get("architectures")
    if architectures and "llama" not in str(architectures).lower():
        raise InputError(f"{source} names the architectures {architectures}, but no model_type. Add that key.")
    return "llama"


def _features_by_key(content: dict[str, Any]) -> list[str]:
    """Looks into `text_config` too, where a model that also reads images keeps its language model's keys."""
    nested = content.get("text_config")
    keys = content | nested if isinstance(nested, dict) else content
    return [feature for feature, signs in _FEATURES_BY_KEY.items() if any(keys.get(sign) for sign in signs)]
