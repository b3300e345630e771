"""The ways to stretch RoPE to a longer context, as a Hugging Face config describes them. `rope` computes them."""

from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, ClassVar

from trainer.config.values import is_null, read_mapping, read_value
from trainer.errors import InputError

ORIGINAL_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretch of the low frequencies. Checkpoints hold a digest of its repr, so its names must stay."""

    rope_type: ClassVar[str] = "llama3"

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class LinearScaling:
    """Divides all frequencies by one factor."""

    rope_type: ClassVar[str] = "linear"

    factor: float


@dataclass(frozen=True)
class YarnScaling:
    """YaRN stretches the low frequencies, and sharpens attention to make up for the longer context."""

    rope_type: ClassVar[str] = "yarn"

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0  # A wave that turns more often than this within the original context stays as it is.
    beta_slow: float = 1.0  # One that turns less often than this is stretched in full.
    truncate: bool = True  # Whether those two bounds are rounded to whole dimensions.
    attention_factor: float | None = None  # Multiplies the queries and the keys. By default it follows from `factor`.
    mscale: float | None = None
    mscale_all_dim: float | None = None


Scaling = RopeScaling | LinearScaling | YarnScaling
_KINDS: dict[str, type[Scaling]] = {kind.rope_type: kind for kind in (RopeScaling, LinearScaling, YarnScaling)}


def in_one_spelling(content: dict[str, Any]) -> dict[str, Any]:
    """Rewrites a config's RoPE settings as `rope_scaling` and `rope_theta`.

    transformers 5 calls the block `rope_parameters` and keeps theta in it. Early versions called its kind `type`.
    """
    content = dict(content)
    if "rope_parameters" in content or "rope_scaling" in content:
        newer = read_mapping("rope_parameters", content.pop("rope_parameters", None))
        rope = dict(read_mapping("rope_scaling", content.get("rope_scaling")) or newer)
        if "rope_theta" in newer and "rope_theta" not in rope | content:
            raise InputError(
                "The model's config has both rope_scaling and rope_parameters. transformers then drops the latter, and "
                f"with it the rope_theta of {newer['rope_theta']}. Move the scaling's keys into rope_parameters."
            )
        for name in ("rope_theta", "partial_rotary_factor"):
            if name in rope:
                content[name] = rope.pop(name)
        if "type" in rope:
            rope.setdefault("rope_type", rope.pop("type"))
        content["rope_scaling"] = rope or None
    return content


def overridden(own: dict[str, Any] | None, changes: dict[str, Any]) -> dict[str, Any]:
    """Applies changes to a `rope_scaling` block. Another kind of scaling takes none of the old kind's values."""
    if not own or changes.get("rope_type", own.get("rope_type")) != own.get("rope_type"):
        return changes
    return own | changes


def read_scaling(content: dict[str, Any], length: int, source: str) -> Scaling | None:
    """Reads the scaling of a config that is `in_one_spelling`. `length` is its max_position_embeddings."""
    block = {name: value for name, value in (content.get("rope_scaling") or {}).items() if not is_null(value)}
    rope_type = str(block.pop("rope_type", "default"))
    if rope_type == "default":
        if block:
            raise InputError(
                f"The rope_scaling of {source} has {min(block)}, but no rope_type that would use it. "
                f"Set rope_scaling.rope_type to one of {', '.join(_KINDS)}."
            )
        return None
    if rope_type not in _KINDS:
        raise InputError(
            f"rope_type in {source} is {rope_type!r}, which is not implemented. "
            f"The trainer supports default, {', '.join(_KINDS)}."
        )
    kind = _KINDS[rope_type]
    if kind is YarnScaling:
        block.setdefault(ORIGINAL_LENGTH, length)
    if kind is not LinearScaling:
        _require_one_original_length(content, block, source)

    scaling = kind(**_read_fields(kind, block, f"the rope_scaling of {source}"))
    if isinstance(scaling, RopeScaling) and scaling.high_freq_factor <= scaling.low_freq_factor:
        raise InputError(f"high_freq_factor in {source} is {scaling.high_freq_factor}, not above low_freq_factor.")
    if isinstance(scaling, YarnScaling) and scaling.beta_fast < scaling.beta_slow:
        raise InputError(f"beta_fast in {source} is {scaling.beta_fast}, below beta_slow.")
    return scaling


def write_scaling(scaling: Scaling | None) -> dict[str, Any] | None:
    """Returns a `rope_scaling` block. It leaves out the defaults, since not every program knows all of their keys."""
    if scaling is None:
        return None
    defaults = {field.name: field.default for field in fields(scaling)}
    chosen = {name: value for name, value in asdict(scaling).items() if value != defaults[name]}
    return {"rope_type": scaling.rope_type, **chosen}


def _require_one_original_length(content: dict[str, Any], block: dict[str, Any], source: str) -> None:
    """transformers 5 prefers a value beside the block to the one in it, and transformers 4 ignores that value."""
    beside = content.get(ORIGINAL_LENGTH)
    if beside is not None and str(beside) != str(block.get(ORIGINAL_LENGTH)):
        raise InputError(
            f"{ORIGINAL_LENGTH} in {source} is {beside}, but its rope_scaling goes by {block.get(ORIGINAL_LENGTH)}. "
            "Keep the key inside rope_scaling alone."
        )


def _read_fields(kind: type[Scaling], block: dict[str, Any], place: str) -> dict[str, Any]:
    by_name = {field.name: field for field in fields(kind)}
    for name in block:
        if name not in by_name:
            # No similar name is suggested. vLLM's attn_factor, for one, does not mean what attention_factor does.
            raise InputError(
                f"Unknown key {name} in {place}. {kind.rope_type} takes {', '.join(by_name)}. "
                f"To train without it, set model.overrides.rope_scaling.{name}=null."
            )
    for name, field in by_name.items():
        if name not in block and field.default is MISSING:
            raise InputError(f"There is no {name} in {place}, which rope_type {kind.rope_type} needs.")

    values = {}
    for name, value in block.items():
        bounds = {"at_least": 0} if name.startswith("mscale") else {"above": 0}
        values[name] = read_value(f"{name} in {place}", value, by_name[name].type, bounds)
    return values
