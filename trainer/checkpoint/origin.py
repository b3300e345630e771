"""Opens the weights that a name stands for: a model, a PEFT adapter on its base, or a run of ours, with LoRA or not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from trainer.checkpoint.locate import find_checkpoint, holds_checkpoints
from trainer.checkpoint.lora_record import BaseRecord, holds_weights
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.store import Checkpoint
from trainer.checkpoint.tensors import StoredTensors
from trainer.errors import InputError
from trainer.model import peft_config, peft_files, published
from trainer.model.adapter import Adapter
from trainer.model.checksum import checksum, checksum_term, text_term
from trainer.model.growth import Weights
from trainer.model.hf_config import adapter_on
from trainer.model.merging import MergedWeights
from trainer.model.shape import ModelShape
from trainer.model.weight_files import refuse_unused, require_shapes
from trainer.model.weights import PretrainedWeights
from trainer.storage.folder import Folder, open_folder
from trainer.storage.textfile import read_json_object

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """Weights that have been opened, with where they come from."""

    name: str  # A hub id or a folder.
    folder: Folder  # Where it was read. A checkpoint is not pruned while this is in use.
    files: Folder  # Has its tokenizer and its generation config.
    weights: Weights  # With every adapter merged in.
    vocab_size: int
    checkpoint: Checkpoint | None = None
    adapter: Adapter | None = None
    beneath: "Origin | None" = None  # What the adapter applies to.

    @property
    def chain(self) -> list["Origin"]:
        """The whole model first, and then that model with each further adapter. This one is the last."""
        beneath = self.beneath.chain if self.beneath else []
        return [*beneath, self]


class Reader:
    """Reads in one process. A job's ranks have a subclass, with which they agree and share the work."""

    def __init__(self, key: str, how_to_name_base: str = "with --base", hub_cache: Path | None = None) -> None:
        """`key` is what messages call the weights. `how_to_name_base` ends the advice on a base that has moved."""
        self.key = key
        self.how_to_name_base = how_to_name_base
        self.hub_cache = hub_cache

    def agree(self, work: Callable[[], T]) -> T:
        return work()

    def on_each_node(self, work: Callable[[Callable[[], None]], T]) -> T:
        """Runs work that reads a node's own disk. The work calls its argument as it gets on."""
        return work(lambda: None)

    def holds_weights(self, folder: str) -> bool:
        return holds_weights(folder)

    def fetch(self, key: str, name: str) -> Path:
        return published.locate(key, name, self.hub_cache)

    def checkpoint(self, name: str) -> Checkpoint:
        return find_checkpoint(name)

    def tensors(self, checkpoint: Checkpoint) -> Weights:
        return StoredTensors(checkpoint.folder)

    def checksum_terms(self, weights: Weights, sizes: Mapping[str, tuple[int, ...]]) -> list[int]:
        return [checksum_term(weights, sizes)]


def open_origin(name: str, shape: ModelShape, reader: Reader, base: str | None = None, bare: bool = False) -> Origin:
    """Opens weights for a model of this shape. Their vocabulary may be smaller than the model's.

    `base` says where the model beneath an adapter now is. `bare` leaves an adapter unread that lies beside a model.
    """
    if reader.agree(lambda: holds_checkpoints(name)):
        return _of_a_checkpoint(reader.checkpoint(name), shape, reader, base)
    folder = reader.fetch(reader.key, name)
    if not reader.agree(lambda: peft_files.holds_adapter(folder)):
        return _of_a_model(name, folder, shape, reader)
    if not base and reader.agree(lambda: peft_files.brings_its_base(name, folder)):
        model = _of_a_model(name, folder, shape, reader)
        return model if bare else _of_an_adapter(name, folder, model, shape, reader)

    base_name = base or reader.agree(lambda: peft_config.base_name(folder))
    base_folder = reader.fetch(published.base_key(name), base_name)
    reader.agree(lambda: published.require_plain_model(name, base_name, base_folder))
    model = _of_a_model(base_name, base_folder, shape, reader)
    return _of_an_adapter(name, folder, model, shape, reader)


def open_frozen(manifest: Manifest, reader: Reader, name: str | None = None) -> Origin:
    """Opens the weights that a LoRA run froze, from where it had them or else from `name`, and checks their values.

    `name` may be the whole model, or the adapter from which the run began.
    """
    record = BaseRecord.of(manifest)
    shape = manifest.shape
    known = record.find(reader.holds_weights)
    place = name or known
    if not place:
        raise InputError(
            f"The adapters need the weights that were in {record.folder}. Say where they are {reader.how_to_name_base}."
        )
    chain = open_origin(place, shape, reader, bare=not record.merged_adapters).chain
    if len(chain) <= record.merged_adapters and name and known:
        chain = open_origin(known, shape, reader, base=name).chain
    frozen = chain[: record.merged_adapters + 1][-1]

    found = checksum_of(frozen, shape, reader)
    if found != record.checksum:
        raise InputError(
            f"The adapters were trained on the weights that were in {record.folder}, with the checksum "
            f"{record.checksum[:12]}. Those in {place} have {found[:12]}. "
            f"Name the right ones {reader.how_to_name_base}."
        )
    return replace(frozen, name=record.name) if place == record.folder else frozen


def checksum_of(origin: Origin, shape: ModelShape, reader: Reader) -> str:
    """Covers the stored values. Merged ones would not do, since a product's rounding differs between processors."""
    model, *adapted = origin.chain
    model_shape = replace(shape, vocab_size=model.vocab_size)
    terms = reader.checksum_terms(model.weights, model_shape.weight_shapes())
    for each in adapted:
        assert each.adapter
        terms += reader.checksum_terms(each.adapter.tensors, each.adapter.sizes)
        terms += [text_term(f"{name} {update.scale!r}") for name, update in each.adapter.updates.items()]
    return checksum(terms)


def _of_a_model(name: str, folder: Path, shape: ModelShape, reader: Reader) -> Origin:
    weights = reader.on_each_node(
        lambda on_progress: PretrainedWeights(shape, folder, may_grow=True, on_progress=on_progress)
    )
    files = open_folder(folder.absolute())
    return Origin(
        name=published.lasting_name(name), folder=files, files=files, weights=weights, vocab_size=weights.vocab_size
    )


def _of_an_adapter(name: str, folder: Path, model: Origin, shape: ModelShape, reader: Reader) -> Origin:
    base_config = Path(model.folder.url, "config.json")
    stored = reader.on_each_node(lambda _: adapter_on(folder, read_json_object(base_config), model.name))
    if stored.unties and shape.tie_word_embeddings:
        raise InputError(
            f"The adapter in {name} makes the head differ from the embedding. "
            "Set model.overrides.tie_word_embeddings=false."
        )
    if stored.vocab_size > shape.vocab_size:
        raise InputError(
            f"The adapter in {name} has {stored.vocab_size:,} ids. Set model.overrides.vocab_size={stored.vocab_size}."
        )
    return Origin(
        name=published.lasting_name(name),
        folder=open_folder(folder.absolute()),
        files=peft_files.files_of(folder, model.files),
        weights=MergedWeights(model.weights, stored.adapter),
        vocab_size=stored.vocab_size,
        adapter=stored.adapter,
        beneath=model,
    )


def _of_a_checkpoint(checkpoint: Checkpoint, shape: ModelShape, reader: Reader, base: str | None) -> Origin:
    stored = checkpoint.manifest.shape
    folder = checkpoint.folder
    require_shapes(shape, {name: [size] for name, size in stored.weight_shapes().items()}, folder, may_grow=True)
    refuse_unused(sorted(stored.weights.keys() - shape.weights.keys()), shape, stored.num_hidden_layers, folder)
    tensors = reader.tensors(checkpoint)
    origin = Origin(
        name=folder.url,
        folder=folder,
        files=folder,
        weights=tensors,
        vocab_size=stored.vocab_size,
        checkpoint=checkpoint,
    )
    if not stored.lora:
        return origin
    frozen = open_frozen(checkpoint.manifest, reader, base)
    adapter = Adapter.of_a_run(tensors, stored)
    return replace(origin, weights=MergedWeights(frozen.weights, adapter), adapter=adapter, beneath=frozen)
