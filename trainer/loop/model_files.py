"""Decides which tokenizer and generation config a run keeps in its checkpoints, for the export."""

import json
from collections.abc import Sequence
from dataclasses import replace

from trainer.chat.turn_ends import naming_turn_end, turn_end_id
from trainer.checkpoint.accepted_sources import accepted_sources
from trainer.checkpoint.resume import ResumePoint
from trainer.config.load import same_path
from trainer.config.phases import sources_of
from trainer.data.chat_format import answers_end_id, template_of
from trainer.data.local_copies import needs_local_copy
from trainer.data.run_data import RunData
from trainer.data.source import Source
from trainer.data.suitability import check_suitability
from trainer.data.tokenizer_checks import belongs_to_weights, misfit, require_made_with, tokenizer_mismatch
from trainer.errors import InputError
from trainer.job import Job
from trainer.model.shape import ModelShape
from trainer.storage.folder import Folder, open_folder
from trainer.tokens.generation import GENERATION_FILE, end_ids, read_generation_config, translate_ids
from trainer.tokens.tokenizer import DOUBT, Tokenizer, read_tokenizer, stored_tokenizer
from trainer.util import console


def model_files(job: Job, data: RunData, start: ResumePoint, origin: Folder | None) -> dict[str, bytes]:
    """Returns those files, and refuses a job whose export would not be the model that it trains.

    `origin` holds the weights that this start loads: a checkpoint, or a model's folder.
    """
    named, sources = job.config.data.tokenizer, _sources(data)
    of_data, of_model = _of_data(job, data, start), _found_in(origin) if origin else None
    if not origin:
        _warn_of_unusual_heads(job.shape)
    _check_data(job, data, start, of_model, named=(of_data or of_model) if named else None)

    generation = read_generation_config(origin) if origin else {}
    is_proven = named or any(source.manifests for source in sources)
    if of_data and of_model and not is_proven and misfit(of_data, sources, job.shape.vocab_size):
        of_data = None  # It only lies beside the data.
    if not (tokenizer := of_data or of_model):
        return _with_generation({}, generation)

    reason = misfit(tokenizer, sources, job.shape.vocab_size)
    template = template_of(sources)
    if of_data and of_model:
        both = _combined(of_data, of_model, bool(named), has_examples=bool(template))
        if both:
            tokenizer = both
            generation = translate_ids(generation, of_model.engine, both.engine)
        else:
            reason, generation = f"the weights came with another tokenizer than {of_data.name}", {}
    tokenizer = _as_in_the_data(tokenizer, sources)
    ends, added = end_ids(generation), tokenizer.engine.get_added_tokens_decoder()
    if not of_model and tokenizer.end_id not in ends and not all(end in added for end in ends):
        generation = {}  # Its ids are another tokenizer's.

    tokenizer = replace(tokenizer, settings=tokenizer.settings | template)
    found_ends = (answers_end_id(source, tokenizer) for source in sources)
    turn_ends = [index for index in found_ends if index is not None]
    if turn_ends:
        stops = list(dict.fromkeys(end_ids(generation) + turn_ends))
        generation |= {"eos_token_id": stops}
        # Rows that came as ids may be masked documents, whose end token must not displace a chat model's.
        of_template = turn_end_id(tokenizer)
        turn_end = next((stop for stop in stops if stop == of_template), turn_ends[-1])
        tokenizer = naming_turn_end(tokenizer, turn_end)

    settings = dict(tokenizer.settings)
    earlier = settings.pop(DOUBT, None)
    if not named and (reason := reason or earlier):
        console.warn(f"Exports will leave the tokenizer out, because {reason}. data.tokenizer names one to keep.")
        settings[DOUBT] = reason
    return _with_generation(replace(tokenizer, settings=settings).files(), generation)


def _warn_of_unusual_heads(shape: ModelShape) -> None:
    if shape.hidden_size % shape.num_attention_heads:
        console.warn(
            f"The model's hidden_size ({shape.hidden_size}) is not a multiple of its num_attention_heads "
            f"({shape.num_attention_heads}), so only transformers 4 will load its export. Version 5 refuses that."
        )


def _check_data(
    job: Job, data: RunData, start: ResumePoint, of_model: Tokenizer | None, named: Tokenizer | None
) -> None:
    """Checks the training and the held-out data of all stages to come."""
    saved = start.checkpoint.manifest if start.checkpoint else None
    accepted = accepted_sources(saved, is_same_run=not start.branched)
    vocab_size = job.shape.vocab_size
    if of_model and not belongs_to_weights(of_model, vocab_size):
        of_model = None
    warnings = check_suitability(data, of_model, vocab_size, named, accepted)
    # On one node, the entrypoint has already said this of data that needed no fetching.
    is_unseen = job.layout.nodes > 1 or any(map(needs_local_copy, sources_of(job.config)))
    if job.config.model.init_from and not (of_model or saved) and is_unseen:
        warnings += filter(None, [tokenizer_mismatch(data.training + data.held_out, job.shape.bos_token_id)])
    for warning in warnings:
        console.warn(warning)


def _sources(data: RunData) -> list[Source]:
    return [samples.source for samples in data.training]


def _with_generation(files: dict[str, bytes], generation: dict) -> dict[str, bytes]:
    return files | ({GENERATION_FILE: json.dumps(generation, indent=2).encode()} if generation else {})


def _of_data(job: Job, data: RunData, start: ResumePoint) -> Tokenizer | None:
    if not (named := job.config.data.tokenizer):
        sources = _sources(data)
        # The tokenizer of the last examples leads, since it has the tokens of the template that the export gets.
        with_examples = [source for source in reversed(sources) if source.has_examples]
        folders = [folder for source in with_examples + sources for folder in source.manifest_folders[:1]]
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


def _combined(of_data: Tokenizer, of_model: Tokenizer, data_is_named: bool, has_examples: bool) -> Tokenizer | None:
    """Joins two tokenizers of one family, or returns None for two that give the same words other ids.

    The data may have been made with the base model's tokenizer, or with one that has more words. The chat template and
    the named tokens are those that the weights have learnt, unless data.tokenizer brings a template.
    """
    ours, theirs = of_data.engine.get_vocab().items(), of_model.engine.get_vocab().items()
    data_leads = bool(of_data.settings.get("chat_template")) and (
        data_is_named or "chat_template" not in of_model.settings
    )
    if has_examples and of_model.words.items() <= ours and not _marks_turns_like(of_model, of_data):
        larger = of_data
    elif theirs <= ours:
        larger = of_data if len(ours) > len(theirs) or not of_data.encodes_like(of_model) else of_model
    elif of_model.words.items() <= ours and (data_leads or not of_data.words.items() <= theirs):
        larger = of_data
    elif of_data.words.items() <= theirs:
        larger = of_model
    else:
        return None
    settings = of_model.settings | of_data.settings if data_leads else of_data.settings | of_model.settings
    model_file = larger.model_file or (of_data.model_file if ours == theirs else None)
    both = replace(larger, settings=settings, model_file=model_file)
    return both.with_document_ids(of_data.begin_id, of_data.end_id) if of_data.end_token else both


def _marks_turns_like(of_model: Tokenizer, of_data: Tokenizer) -> bool:
    """Whether the model's tokenizer gives the data's conversations their ids, with the spaces around their markers."""
    models_added = of_model.engine.get_added_tokens_decoder()
    datas_added = of_data.engine.get_added_tokens_decoder()
    has_each = all(index in models_added and models_added[index] == token for index, token in datas_added.items())
    return has_each and of_data.encodes_like(of_model)


def _as_in_the_data(tokenizer: Tokenizer, sources: Sequence[Source]) -> Tokenizer:
    """Gives the tokenizer the begin and end tokens that the documents have."""
    if made := next((source.manifests[0] for source in sources if source.manifests), None):
        return tokenizer.with_document_ids(made.begin_id, made.end_id)
    return tokenizer if sources[0].read(0, 1)[0] == tokenizer.begin_id else tokenizer.as_published()
