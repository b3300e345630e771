"""Reads a PEFT adapter's folder, and accounts for every tensor in it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from trainer.errors import InputError
from trainer.model.adapter import Adapter, Update
from trainer.model.partition import Tile
from trainer.model.peft_config import CONFIG_FILE, MERGE_IT, AdapterConfig
from trainer.model.shape import ModelShape
from trainer.model.spec import EMBEDDING, HEAD, factor_name
from trainer.model.weight_files import StoredTensor, holds_model, read_slices, refuse_quantized, tensors_in
from trainer.storage import hub
from trainer.storage.folder import Folder, LocalFolder
from trainer.tokens.generation import GENERATION_FILE
from trainer.tokens.tokenizer import MODEL_FILE, TOKENIZER_FILES

WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."


def holds_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file()


def brings_its_base(name: str, folder: Path) -> bool:
    """Whether an adapter applies to a model in its own folder. transformers never looks for one in a hub repository."""
    return holds_model(folder) and not hub.is_hub_id(name)


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter from PEFT's files, with what it changes in its base's config."""

    adapter: Adapter
    vocab_size: int  # It is above the base's where the adapter brings new tokens.
    unties: bool  # Whether it makes the head of a tied base differ from the embedding.


def read_adapter(folder: Path, base: ModelShape) -> PeftAdapter:
    """Reads an adapter's config and its file's header, and checks that both fit the base model."""
    config = AdapterConfig.read(folder)
    stored = _StoredTensors(folder)
    whole_embedding = stored.whole(EMBEDDING, config)
    vocab_size = base.vocab_size
    if whole_embedding and whole_embedding.shape:
        vocab_size = max(vocab_size, whole_embedding.shape[0])
    shape = replace(base, vocab_size=vocab_size, tie_word_embeddings=False)

    changes = {name: _change_of(name, stored, config) for name in base.weights}
    unties = False
    if base.tie_word_embeddings:
        changes[EMBEDDING], changes[HEAD] = _tied_changes(changes[EMBEDDING], stored, config)
        unties = changes[EMBEDDING] != changes[HEAD]
    stored.refuse_unused(config)
    if vocab_size > base.vocab_size and not changes[HEAD].whole:
        raise InputError(f"{stored.path} has an embedding of {vocab_size:,} ids, but no {HEAD} for the new ones.")
    return PeftAdapter(_adapter_of(changes, shape), vocab_size, unties)


def files_of(folder: Path, of_base: Folder) -> Folder:
    """Returns a folder with an adapted model's tokenizer and generation config: the adapter's, or else the base's."""
    if not any((folder / name).exists() for name in (TOKENIZER_FILES[0], MODEL_FILE, "vocab.json")):
        return of_base
    return _WithBaseConfigs(str(folder), of_base)


class _WithBaseConfigs(LocalFolder):
    """An adapter's folder, which takes the configs that it lacks from its base."""

    def __init__(self, url: str, of_base: Folder) -> None:
        super().__init__(url)
        self._of_base = of_base

    def __truediv__(self, name: str) -> Folder:
        return LocalFolder(self.url) / name

    def open(self, name: str) -> IO[bytes]:
        if name in (GENERATION_FILE, "config.json") and not Path(self.url, name).exists():
            return self._of_base.open(name)
        return super().open(name)


@dataclass(frozen=True)
class _View:
    """A stored tensor, turned the way that the model needs it."""

    tensor: StoredTensor
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape[::-1] if self.transposed else self.tensor.shape


@dataclass(frozen=True)
class _Change:
    """What happens to one weight."""

    original: StoredTensor | None  # Overwrites the base's own weight, and so any weight that is tied to it.
    copy: StoredTensor | None  # From modules_to_save.
    update: Update | None
    factors: tuple[_View, ...]  # A and B, where there is an update.

    @property
    def whole(self) -> StoredTensor | None:
        return self.copy or self.original


class _StoredTensors:
    """The tensors of an adapter's file. It notes which have been asked for."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / WEIGHTS_FILE
        if not self.path.is_file():
            raise InputError(
                f"{folder} has no {WEIGHTS_FILE}. An adapter_model.bin is not read, because it can run code. "
                "PEFT's save_pretrained converts it."
            )
        self._tensors = {tensor.name: tensor for tensor in tensors_in(self.path)}
        self._used: set[str] = set()
        refuse_quantized(self._tensors.values())

    def find(self, module: str, *endings: str) -> StoredTensor | None:
        """Returns the module's tensor with the first of these endings that the file has."""
        names = [f"{PREFIX}{module}.{ending}" for ending in endings]
        self._used.update(names)
        return next((self._tensors[name] for name in names if name in self._tensors), None)

    def require(self, module: str, ending: str, key: str) -> StoredTensor:
        tensor = self.find(module, ending)
        if not tensor:
            raise InputError(f"{self.path} has no {PREFIX}{module}.{ending}, which {key} in {CONFIG_FILE} asks for.")
        return tensor

    def whole(self, weight: str, config: AdapterConfig) -> StoredTensor | None:
        """Returns the file's own copy of a whole weight, if it has one."""
        module, _, kind = weight.rpartition(".")  # The kind is weight or bias.
        return self.find(module, f"base_layer.{kind}" if config.update_of(module) else kind)

    def refuse_unused(self, config: AdapterConfig) -> None:
        unused = sorted(self._tensors.keys() - self._used)
        if unused:
            raise InputError(
                f"{self.path} holds {unused[0]}, for which {config.path.name} and the base model have no place. "
                f"Check that the base is the right one. Or else: {MERGE_IT}"
            )


def _change_of(weight: str, stored: _StoredTensors, config: AdapterConfig) -> _Change:
    module, _, kind = weight.rpartition(".")
    if config.saves(module):
        stored.find(module, f"modules_to_save.{kind}")  # PEFT may write the copy twice, and reads only the other.
        copy = stored.require(module, kind, "modules_to_save")
        return _Change(stored.find(module, f"original_module.{kind}"), copy, None, ())

    update = config.update_of(module) if kind == "weight" else None
    factors: tuple[_View, ...] = ()
    if update and weight == EMBEDDING:  # PEFT adds the transpose of B @ A to an embedding.
        endings = ("lora_embedding_B", "lora_embedding_A")
        factors = tuple(_View(stored.require(module, each, "target_modules"), transposed=True) for each in endings)
    elif update:
        endings = ("lora_A.weight", "lora_B.weight")
        factors = tuple(_View(stored.require(module, each, "target_modules")) for each in endings)
    return _Change(stored.whole(weight, config), None, update, factors)


def _tied_changes(embedding: _Change, stored: _StoredTensors, config: AdapterConfig) -> tuple[_Change, _Change]:
    """Returns the changes to the embedding and to the head of a tied base."""
    if config.keeps_tie and (embedding.copy or embedding.update):
        # PEFT gives the head the embedding's own tensors, and writes them under both names.
        stored.find("lm_head", "weight", "base_layer.weight", "lora_A.weight", "lora_B.weight")
        stored.find("lm_head", "original_module.weight", "modules_to_save.weight")
        return embedding, embedding
    head = _change_of(HEAD, stored, config)
    original = head.original or embedding.original  # The two share it, and the head's is loaded last.
    return replace(embedding, original=original), replace(head, original=original)


def _adapter_of(changes: dict[str, _Change], shape: ModelShape) -> Adapter:
    views: dict[str, _View] = {}

    def add(name: str, view: _View, size: tuple[int, ...]) -> None:
        if view.shape != size:
            needed = size[::-1] if view.transposed else size
            raise InputError(
                f"{view.tensor.name} has the shape {list(view.tensor.shape)} in {view.tensor.file}, but "
                f"{CONFIG_FILE} and the base model need it as {list(needed)}."
            )
        views[name] = view

    for name, change in changes.items():
        size = shape.weights[name].shape
        if change.whole:
            add(name, _View(change.whole), size)
        if change.update:
            add(factor_name(name, "A"), change.factors[0], (change.update.rank, size[-1]))
            add(factor_name(name, "B"), change.factors[1], (size[0], change.update.rank))
    return Adapter(
        tensors=_Views(views),
        sizes={name: view.shape for name, view in views.items()},
        updates={name: change.update for name, change in changes.items() if change.update},
        replaced=frozenset(name for name, change in changes.items() if change.whole),
    )


@dataclass(frozen=True)
class _Views:
    """Fills tiles from an adapter's file."""

    views: dict[str, _View]

    def fill(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            view = self.views[tile.name]
            if view.transposed:
                tile.values.copy_(read_slices(view.tensor, tile.slices[::-1]).T)
            else:
                tile.values.copy_(read_slices(view.tensor, tile.slices))
