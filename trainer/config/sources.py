"""The places that settings come from. Each gives a list of settings under checked keys, with values still unread."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, get_origin

from trainer.config.schema import KEYS, SECTIONS
from trainer.config.values import looks_secret, parse_yaml, read_mapping
from trainer.errors import InputError, hint
from trainer.storage.paths import expand_home
from trainer.storage.textfile import read_text
from trainer.util import console

OVERRIDES = "model.overrides"
# A start saves every key, and a person sets only some. These stand for all: one of each section that every release has.
ALWAYS_SAVED = (
    "run.compile_timeout_s",
    "model.overrides",
    "data.val_fraction",
    "train.max_skipped_in_a_row",
    "optim.eps",
    "parallel.join_timeout_s",
    "checkpoint.keep_every_steps",
    "precompile.before_training",
    "eval.max_samples",
    "log.every_steps",
)
_VARIABLE = re.compile(r"TRAINER_(MODE|STAGES|[A-Z]+__\w+)")


@dataclass(frozen=True)
class Setting:
    """A key and its unread value. `source` says where it was set, for messages."""

    key: str
    value: Any
    source: str


def recipes() -> dict[str, Path]:
    """Returns the recipes that were installed with the trainer, or else those of its checkout."""
    package = importlib.util.find_spec("trainer_recipes")
    folder = Path(package.origin).parent if package and package.origin else Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def describe_recipes() -> str:
    """Returns a line for each recipe, from the comment that opens its file."""
    summaries = {name: read_text(path).partition("\n")[0].lstrip("# ") for name, path in recipes().items()}
    return "\n".join(f"  {name:<26}{summary}" for name, summary in summaries.items())


def is_experimental(name: str) -> bool:
    """Whether the comment that opens a recipe or config file says so."""
    return read_text(find_config(name)).startswith("# Experimental")


def find_config(name: str) -> Path:
    path = expand_home(name)
    if path.exists() and not path.is_dir():
        return path
    if name in recipes():
        return recipes()[name]
    advice = hint(path.stem, recipes()) or f" The recipes are {', '.join(recipes())}."
    raise InputError(f"The config {name!r} is neither a file nor a recipe.{advice}")


def from_file(path: Path) -> list[Setting]:
    content = parse_yaml(read_text(path), str(path))
    if not isinstance(content, dict | None):
        raise InputError(
            f"{path} must hold sections such as `train:`, but holds {console.redact(str(content))[:60]!r}."
        )
    return from_mapping(content or {}, str(path))


def from_environment(environment: Mapping[str, str]) -> list[Setting]:
    """Leaves other `TRAINER_*` names alone: Kubernetes makes such names for a Service called trainer."""
    settings: list[Setting] = []
    for name, value in sorted(environment.items()):
        match = _VARIABLE.fullmatch(name)
        is_empty_mode = name == "TRAINER_MODE" and not value
        if match and not is_empty_mode:
            key = match[1].lower().replace("__", ".")
            settings += _expand(key, value, name)
    return settings


def from_arguments(arguments: Sequence[str]) -> list[Setting]:
    settings: list[Setting] = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not equals or ":" in name:  # An address may have an = of its own.
            raise InputError(f"{argument!r} is not of the form key=value. A config file goes after --config.")
        settings += _expand(name, value, "the command line")
    return settings


def from_mapping(content: Mapping[Any, Any], source: str) -> list[Setting]:
    return [setting for name, value in content.items() for setting in _expand(str(name), value, source)]


def _expand(name: str, value: Any, source: str) -> Iterator[Setting]:
    """Yields the setting of a key, or those of all keys in a section."""
    if name in SECTIONS or name == OVERRIDES:
        mapping = read_mapping(f"{name} (from {source})", value)
        if name == OVERRIDES and not mapping:
            yield Setting(name, None, source)  # An empty value drops the overrides of earlier sources.
        for leaf, item in mapping.items():
            yield from _expand(f"{name}.{leaf}", item, source)
    elif name in KEYS and get_origin(KEYS[name].type) is tuple:
        yield Setting(name, _as_list(value), source)
    elif name in KEYS and isinstance(value, date):  # From YAML's !!timestamp, which OmegaConf cannot hold.
        yield Setting(name, value.isoformat(), source)
    elif name in KEYS or name.startswith(f"{OVERRIDES}."):
        yield Setting(name, value, source)
    else:
        raise _unknown_key(name, value, source)


def _unknown_key(name: str, value: Any, source: str) -> InputError:
    """Suggests the same key in another section, or else the key or section that is spelled most alike."""
    may_be_a_section = isinstance(value, dict)
    leaf = name.rpartition(".")[2]
    choices = [known for known in KEYS if known.rpartition(".")[2] == leaf]
    if not choices:
        choices = [*KEYS, *SECTIONS] if may_be_a_section else list(KEYS)
    shown = "" if looks_secret(name) or may_be_a_section else f" to {value!r}"
    advice = hint(name, choices) or " See docs/config-reference.md."
    return InputError(f"Unknown key {name} (set{shown} in {source}).{advice}")


def _as_list(value: Any) -> Any:
    """Splits `[a, b]` before interpolation, so that each item's own quotes and escapes hold."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with contextlib.suppress(InputError):  # An unquoted ${...} is not YAML. It is split once it is resolved.
            return parse_yaml(value, "")
    return value
