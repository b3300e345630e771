"""Which files of a Hugging Face folder hold its weights, and which tensor is which."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from trainer.errors import InputError
from trainer.model.families import FAMILIES
from trainer.model.shape import INDEX_FILE, ModelShape
from trainer.model.spec import EMBEDDING, HEAD
from trainer.storage.filekind import refuse_lfs_pointer
from trainer.storage.textfile import read_json_object
from trainer.util import console

if TYPE_CHECKING:
    import torch

_ONE_FILE = "model.safetensors"
_ROTARY_TABLE = re.compile(r".*rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)")
_NOT_READ = "holds no .safetensors weights that transformers would load. Its save_pretrained converts other formats."


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as the header of its safetensors file describes it."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def entry_file(names: Collection[str], config: dict) -> str | None:
    """Returns the weights file or the index that transformers begins with, among a folder's names."""
    if config.get("transformers_weights"):
        return config["transformers_weights"]
    for name in (_ONE_FILE, INDEX_FILE):
        if name in names:
            return name
    return None


def files_behind(entry: str, locate: Callable[[str], Path]) -> list[str]:
    """Returns the weights file itself, or the files that an index lists."""
    entry = _inside(entry, "transformers_weights in config.json")
    if not entry.endswith(".index.json"):
        return [entry]
    index = locate(entry)
    file_of = read_json_object(index).get("weight_map")
    if not isinstance(file_of, dict):
        raise InputError(f"{index} has no weight_map from tensors to files.")
    return sorted({_inside(name, index) for name in file_of.values()})


def _inside(name: object, named_by: object) -> str:
    """Returns a file's name, unless it leads out of the model's folder."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{named_by} names {name!r}, which is no file inside the model's folder.")
    return name


def holds_model(folder: Path) -> bool:
    """Whether a folder has a config.json, and weights other than an adapter's."""
    if not (folder / "config.json").is_file():
        return False
    names = [path.name for path in folder.iterdir()]
    return bool(entry_file(names, _config(folder)) or _has_pickles(names) or _loose_files(names))


def tensors_in(path: Path) -> list[StoredTensor]:
    """Reads the header of a safetensors file."""
    try:
        with path.open("rb") as stream:
            refuse_lfs_pointer(stream.read(200), path)
        with safe_open(path, "np") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [StoredTensor(path, name, tuple(part.get_shape()), part.get_dtype()) for name, part in parts.items()]
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read {path}: {error}. Was its download cut short?") from error


def read_slices(tensor: StoredTensor, slices: tuple[slice, ...]) -> "torch.Tensor":
    with safe_open(tensor.file, "pt") as weights:
        return weights.get_slice(tensor.name)[slices]


def refuse_quantized(tensors: Iterable[StoredTensor]) -> None:
    for tensor in tensors:
        if not re.fullmatch(r"B?F\d\d", tensor.dtype):
            raise InputError(f"{tensor.name} in {tensor.file} is of type {tensor.dtype}. Give unquantized weights.")


def find_tensors(folder: Path) -> dict[str, list[StoredTensor]]:
    """Lists the stored tensors by the name of the weight that transformers would take each for."""
    found: dict[str, list[StoredTensor]] = {}
    for path in _weight_files(folder):
        for tensor in tensors_in(path):
            # A LlamaModel, which has no head, saves its names without the prefix.
            lacks_prefix = tensor.name.startswith(("embed_tokens.", "layers.", "norm."))
            found.setdefault(f"model.{tensor.name}" if lacks_prefix else tensor.name, []).append(tensor)
    return {name: copies for name, copies in found.items() if not _ROTARY_TABLE.fullmatch(name)}


def match_tensors(shape: ModelShape, folder: Path, may_grow: bool = False) -> dict[str, list[StoredTensor]]:
    """Returns the stored copies of each weight, and refuses a folder with a tensor too few or too many.

    The copies of a weight must be equal, which only their values can tell.
    """
    found = find_tensors(folder)
    config = _config(folder)
    if shape.tie_word_embeddings:
        found[EMBEDDING] = found.get(EMBEDDING, []) + found.pop(HEAD, [])
    elif (FAMILIES[shape.model_type].defaults | config).get("tie_word_embeddings"):  # model.overrides unties them.
        tied = found.get(EMBEDDING) or found.get(HEAD)
        if tied:
            found = {EMBEDDING: tied, HEAD: tied} | found
    unused = sorted(found.keys() - shape.weights.keys())
    stored_sizes = {name: [copy.shape for copy in copies] for name, copies in found.items()}
    require_shapes(shape, stored_sizes, folder, may_grow)
    refuse_quantized(copy for name in shape.weights for copy in found[name])
    refuse_unused(unused, shape, config.get("num_hidden_layers"), folder)
    return {name: found[name] for name in shape.weights}


def require_shapes(shape: ModelShape, stored: dict[str, list[tuple[int, ...]]], place: object, may_grow: bool) -> None:
    """Refuses a weight that is missing, or that has a stored copy of the wrong shape.

    With `may_grow`, the embedding and the head may have fewer rows than the model's.
    """
    rows = next((size[0] for size in stored.get(EMBEDDING, []) if size), 0)
    for name, size in shape.weight_shapes().items():
        if may_grow and name in (EMBEDDING, HEAD) and 0 < rows < size[0]:
            size = (rows, *size[1:])
        if not stored.get(name):
            others = sorted(stored.keys() - shape.weights.keys())
            beside = f" It has {others[0]}, which the model does not know." if others else ""
            raise InputError(f"{name} is missing in {place}, but the model needs it as {list(size)}.{beside}")
        for found in stored[name]:
            if may_grow and name == EMBEDDING and rows > size[0]:
                raise InputError(
                    f"{place} has weights for {rows:,} ids, and vocab_size is only {size[0]:,}. A vocabulary cannot "
                    "shrink, and may be larger than its tokenizer. So leave model.overrides.vocab_size out."
                )
            if found != size:
                raise InputError(
                    f"{name} has the shape {list(found)} in {place}, but the model needs it as {list(size)}."
                )


def refuse_unused(unused: list[str], shape: ModelShape, own_layers: object, place: object) -> None:
    """Refuses stored tensors that the model has no place for, except the layers that model.overrides has cut off."""
    removed_layers = range(shape.num_hidden_layers, own_layers if isinstance(own_layers, int) else 0)
    left = [name for name in unused if not _is_weight_of(removed_layers, name, shape)]
    if left:
        more = f" and {len(left) - 1} more" if len(left) > 1 else ""
        raise InputError(
            f"{place} holds {left[0]}{more}, which the model would leave unused, so it would not be the same model."
        )
    if unused:
        console.warn(f"model.overrides leaves {len(unused)} tensors of {place} unused, such as {unused[0]}.")


def _is_weight_of(layers: range, name: str, shape: ModelShape) -> bool:
    """Whether a tensor is one of a block's usual weights, in one of these layers."""
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
    if match is None:
        return False
    index, name_in_block = match.groups()
    return int(index) in layers and f"model.layers.0.{name_in_block}" in shape.weights


def _weight_files(folder: Path) -> list[Path]:
    names = sorted(path.name for path in folder.iterdir())
    entry = entry_file(names, _config(folder))
    if entry:
        names = files_behind(str(entry), folder.joinpath)
    elif _has_pickles(names):  # transformers would load those, and not any safetensors files beside them.
        names = []
    else:  # transformers would load nothing, so these files cannot contradict its choice.
        names = _loose_files(names)
    if not names:
        raise InputError(f"{folder} {_NOT_READ}")
    return [folder / name for name in names]


def _has_pickles(names: list[str]) -> bool:
    return any(name.startswith("pytorch_model.bin") for name in names)


def _loose_files(names: list[str]) -> list[str]:
    """Returns the safetensors files that are neither hidden nor an adapter's."""
    return [name for name in names if name.endswith(".safetensors") and not name.startswith((".", "adapter_"))]


def _config(folder: Path) -> dict:
    return read_json_object(folder / "config.json") if (folder / "config.json").exists() else {}
