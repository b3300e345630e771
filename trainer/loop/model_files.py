"""Decides which tokenizer and generation config a run keeps in its checkpoints, for the export."""

import json
from collections.abc import Sequence
from dataclasses import replace

from trainer.checkpoint.resume import Start
from trainer.config.load import same_path
from trainer.data.run_data import RunData
from trainer.data.source import Source
from trainer.data.tokenizer_checks import require_made_with
from trainer.errors import InputError
from trainer.job import Job
from trainer.tokens.generation import GENERATION_FILE, end_ids, read_generation_config, translate_ids
from trainer.tokens.settings import Settings, read_settings
from trainer.tokens.tokenizer import DOUBT, Tokenizer, read_tokenizer, stored_tokenizer
from trainer.util import console
from trainer.util.storage import Folder, open_folder


def model_files(job: Job, data: RunData, start: Start, origin: Folder | None) -> dict[str, bytes]:
    """Returns those files. `origin` holds the weights that this start loads: a checkpoint, or a model's folder."""
    named, sources = job.config.data.tokenizer, _sources(data)
    of_data, of_model = _of_data(job, data, start), _found_in(origin) if origin else None
    generation = read_generation_config(origin) if origin else {}
    is_proven = named or any(source.manifests for source in sources)
    if of_data and of_model and not is_proven and _misfit(of_data, sources, job.shape.vocab_size):
        of_data = None  # It only lies beside the data.
    if not (tokenizer := of_data or of_model):
        return _with_generation({}, generation)

    reason, template = _misfit(tokenizer, sources, job.shape.vocab_size), _template_of(sources)
    if of_data and of_model:
        if both := _combined(of_data, of_model, bool(named)):
            tokenizer, generation = both, translate_ids(generation, of_model.engine, both.engine)
        else:
            reason, generation = f"the weights came with another tokenizer than {of_data.name}", {}
    tokenizer = _as_in_the_data(tokenizer, sources)
    ends, added = end_ids(generation), tokenizer.engine.get_added_tokens_decoder()
    if not of_model and tokenizer.end_id not in ends and not all(end in added for end in ends):
        generation = {}  # Its ids are another tokenizer's.

    if turn_ends := [
        made.turn_end_id for source in sources for made in source.manifests if made.turn_end_id is not None
    ]:
        generation |= {"eos_token_id": list(dict.fromkeys(end_ids(generation) + turn_ends))}

    settings = tokenizer.settings | template
    earlier = settings.pop(DOUBT, None)
    if not named and (reason := reason or earlier):
        console.warn(f"Exports will leave the tokenizer out, because {reason}. data.tokenizer names one to keep.")
        settings[DOUBT] = reason
    return _with_generation(replace(tokenizer, settings=settings).files(), generation)


def _sources(data: RunData) -> list[Source]:
    return [samples.source for samples in data.training]


def _template_of(sources: Sequence[Source]) -> Settings:
    """Returns the chat template that the examples were made with, and its tokens. The model learns that one."""
    found = {}
    for source in sources:
        for made, folder in zip(source.manifests, source.manifest_folders, strict=True):
            if made.has_examples and "chat_template" in (settings := read_settings(folder)):
                keys = ("chat_template", "bos_token", "eos_token")
                found[str(settings["chat_template"])] = source, {key: settings.get(key) for key in keys}
    if len(found) > 1:
        names = " and ".join(source.name for source, _ in found.values())
        console.warn(f"{names} were prepared with different chat templates. Exports get the last.")
    return [*found.values()][-1][1] if found else {}


def _with_generation(files: dict[str, bytes], generation: dict) -> dict[str, bytes]:
    return files | ({GENERATION_FILE: json.dumps(generation, indent=2).encode()} if generation else {})


def _of_data(job: Job, data: RunData, start: Start) -> Tokenizer | None:
    if not (named := job.config.data.tokenizer):
        sources = _sources(data)
        folders = [folder for source in sources for folder in source.manifest_folders[:1]]
        folders += [source.folder for source in sources]
        return next(filter(None, (_found_in(open_folder(folder)) for folder in folders)), None)
    if start.checkpoint and same_path(named, start.checkpoint.manifest.config.get("data.tokenizer")):
        return None  # A resume does not need the hub, or the tokenizer's own folder.
    tokenizer = read_tokenizer(named)
    require_made_with(data.training, tokenizer)
    return tokenizer


def _found_in(folder: Folder) -> Tokenizer | None:
    try:
        return stored_tokenizer(folder)
    except InputError as error:  # Training needs none.
        console.warn(f"The tokenizer in {folder} is left out. {error}")
        return None


def _misfit(tokenizer: Tokenizer, sources: Sequence[Source], vocab_size: int) -> str | None:
    """Says why a tokenizer cannot belong to this model and these token files."""
    if tokenizer.needed_vocab_size > vocab_size:
        return f"it needs {tokenizer.needed_vocab_size:,} ids, and the model has {vocab_size:,}"
    beyond = (source for source in sources if source.largest_sampled_id >= tokenizer.vocab_size)
    return next((f"{source.name} holds ids that it lacks" for source in beyond), None)


def _combined(of_data: Tokenizer, of_model: Tokenizer, data_is_named: bool) -> Tokenizer | None:
    """Joins two tokenizers of one family, or returns None for two that give the same words other ids.

    The data may have been made with the base model's tokenizer, or with one that has more words. The chat template and
    the named tokens are those that the weights have learnt, unless data.tokenizer brings a template.
    """
    ours, theirs = of_data.engine.get_vocab().items(), of_model.engine.get_vocab().items()
    data_leads = bool(of_data.settings.get("chat_template")) and (
        data_is_named or "chat_template" not in of_model.settings
    )
    if theirs <= ours:
        larger = of_data if len(ours) > len(theirs) or not of_data.encodes_like(of_model) else of_model
    elif of_model.words.items() <= ours and (data_leads or not of_data.words.items() <= theirs):
        larger = of_data
        if moved := [token for token, index in theirs if of_data.engine.token_to_id(token) not in (None, index)]:
            console.warn(f"{of_data.name} gives {min(moved)} another id, and the weights' rows do not move with it.")
    elif of_data.words.items() <= theirs:
        larger = of_model
    else:
        return None
    settings = of_model.settings | of_data.settings if data_leads else of_data.settings | of_model.settings
    model_file = larger.model_file or (of_data.model_file if ours == theirs else None)
    both = replace(larger, settings=settings, model_file=model_file)
    return both.with_document_ids(of_data.begin_id, of_data.end_id) if of_data.end_token else both


def _as_in_the_data(tokenizer: Tokenizer, sources: Sequence[Source]) -> Tokenizer:
    """Gives the tokenizer the begin and end tokens that the documents have."""
    if made := next((source.manifests[0] for source in sources if source.manifests), None):
        return tokenizer.with_document_ids(made.begin_id, made.end_id)
    return tokenizer if sources[0].read(0, 1)[0] == tokenizer.begin_id else tokenizer.as_published()
