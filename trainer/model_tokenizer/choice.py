"""Decides which tokenizer belongs to a model: when a run starts, and for `export` and `generate`.

A start has two candidates. The data's tokenizer is `data.tokenizer`, or else the one that is stored with the token
files. The model's tokenizer is the one that is stored with the weights which the start loads. The run keeps the
following in its checkpoints:

- The vocabulary is that of the candidate which includes the other.
- The chat template is the first that exists of these: the template that the run's last examples were prepared with,
  that of `data.tokenizer`, the model's, and that of the tokenizer which is stored with the data.
- The begin and end tokens are those that the documents have.
- `eos_token` is the token that ends the answers, if the run has examples, because servers stop at `eos_token`.

The result is in doubt if it has more words than the model has ids, if it lacks ids that the data holds, or if neither
candidate includes the other. The checkpoints then record why, unless `data.tokenizer` has named the tokenizer.

An export gets the tokenizer of `--tokenizer`, or else the checkpoint's if that is not in doubt. `generate` takes the
tokenizer of `--tokenizer`, or else the stored one. "The tokenizer of an export" in docs/formats.md has the details.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainer.chat.turn_ends import naming_turn_end, turn_end_id
from trainer.checkpoint.store import Checkpoint
from trainer.config.load import same_path
from trainer.data.chat_format import answers_end_id, template_of
from trainer.data.samples import Samples
from trainer.data.source import Source
from trainer.data.tokenizer_checks import require_made_with
from trainer.errors import InputError
from trainer.model_tokenizer.token_ids import named_end_ids
from trainer.storage.folder import Folder
from trainer.tokens.comparison import find_difference
from trainer.tokens.document_tokens import recorded_tokens
from trainer.tokens.generation import end_ids, read_generation_config, translate_ids
from trainer.tokens.tokenizer import DOUBT, ENDS_TURNS, Tokenizer, read_tokenizer, stored_tokenizer
from trainer.util import console

# Whether a tokenizer can belong to a model


def belongs_to_weights(tokenizer: Tokenizer, vocab_size: int) -> bool:
    """Whether no run has put the tokenizer in doubt, and the model has an id for each of its words."""
    return DOUBT not in tokenizer.settings and tokenizer.needed_vocab_size <= vocab_size


def misfit(tokenizer: Tokenizer, sources: Sequence[Source], vocab_size: int) -> str | None:
    """Says why a tokenizer cannot belong to this model and these token files, or returns None if it can."""
    if tokenizer.needed_vocab_size > vocab_size:
        return f"it needs {tokenizer.needed_vocab_size:,} ids, and the model has {vocab_size:,}"
    for source in sources:
        if source.largest_sampled_id >= tokenizer.vocab_size:
            return f"{source.name} holds ids that it lacks"
    return None


def models_tokenizer(folder: Folder | None, vocab_size: int) -> Tokenizer | None:
    """Returns the tokenizer of a model's folder or a checkpoint, if it has one that can belong to the weights."""
    tokenizer = readable_tokenizer(folder) if folder else None
    if tokenizer and belongs_to_weights(tokenizer, vocab_size):
        return tokenizer
    return None


def readable_tokenizer(folder: Folder, warn: bool = False) -> Tokenizer | None:
    """Returns a folder's tokenizer. One that cannot be read counts as none, because training needs no tokenizer."""
    try:
        return stored_tokenizer(folder)
    except InputError as error:
        if warn:
            console.warn(f"The tokenizer in {folder} is left out. {error}")
        return None


# When a run starts


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """The tokenizers that a start chooses from."""

    of_data: Tokenizer | None
    of_model: Tokenizer | None
    is_named: bool  # data.tokenizer is set.

    @property
    def named(self) -> Tokenizer | None:
        """The tokenizer that data.tokenizer names. A resumed run has it from its checkpoint."""
        if not self.is_named:
            return None
        return self.of_data or self.of_model


@dataclass(frozen=True)
class RunTokenizer:
    """The tokenizer that a run keeps in its checkpoints, and the generation config whose ids are that tokenizer's."""

    tokenizer: Tokenizer | None
    generation: dict[str, Any]


def find_candidates(
    name: str | None, training: Sequence[Samples], checkpoint: Checkpoint | None, origin: Folder | None
) -> Candidates:
    """Reads the data's tokenizer and the model's.

    `name` is data.tokenizer. `origin` holds the weights that the start loads: the `checkpoint`, or a model's folder.
    """
    if not name:
        of_data = _stored_with_data([samples.source for samples in training])
    elif checkpoint and same_path(name, checkpoint.manifest.config.get("data.tokenizer")):
        of_data = None  # The checkpoint has it, so a resume needs neither the hub nor the tokenizer's own folder.
    else:
        of_data = read_tokenizer(name)
        require_made_with(training, of_data)
    of_model = readable_tokenizer(origin, warn=True) if origin else None
    return Candidates(of_data=of_data, of_model=of_model, is_named=bool(name))


def choose_for_run(
    candidates: Candidates, sources: Sequence[Source], vocab_size: int, generation: dict[str, Any]
) -> RunTokenizer:
    """Applies the rule above to the run's training `sources`. `generation` is the config that came with the weights."""
    of_data = candidates.of_data
    of_model = candidates.of_model
    is_proven = candidates.is_named or any(source.manifests for source in sources)
    if of_data and of_model and not is_proven and misfit(of_data, sources, vocab_size):
        of_data = None  # It only lies beside the data.
    tokenizer = of_data or of_model
    if not tokenizer:
        return RunTokenizer(None, generation)

    doubt = misfit(tokenizer, sources, vocab_size)
    template = template_of(sources)
    if of_data and of_model:
        combined = _combined(of_data, of_model, data_is_named=candidates.is_named, has_examples=bool(template))
        if combined:
            tokenizer = combined
            generation = translate_ids(generation, of_model.engine, combined.engine)
        else:
            doubt = f"the weights came with another tokenizer than {of_data.name}"
            generation = {}

    tokenizer = _with_documents_tokens(tokenizer, sources)
    if not of_model and not _can_be_ends_of(tokenizer, end_ids(generation)):
        generation = {}  # Its ids are another tokenizer's.
    tokenizer = replace(tokenizer, settings=tokenizer.settings | template)

    answer_ends = _answer_ends(sources, tokenizer)
    if answer_ends:
        stops = list(dict.fromkeys(end_ids(generation) + answer_ends))
        generation = generation | {"eos_token_id": stops}
        tokenizer = _naming_answers_end(tokenizer, stops, answer_ends)

    return RunTokenizer(_with_doubt(tokenizer, doubt, candidates.is_named), generation)


def _stored_with_data(sources: Sequence[Source]) -> Tokenizer | None:
    # The tokenizer of the last examples leads, since it has the tokens of the template that the export gets.
    with_examples = [source for source in reversed(sources) if source.has_examples]
    prepared = [source.manifest_folders[0] for source in [*with_examples, *sources] if source.manifest_folders]
    beside = [source.folder for source in sources]
    for folder in prepared + beside:
        tokenizer = readable_tokenizer(folder, warn=True)
        if tokenizer:
            return tokenizer
    return None


def _combined(of_data: Tokenizer, of_model: Tokenizer, data_is_named: bool, has_examples: bool) -> Tokenizer | None:
    """Joins two tokenizers of one family, or returns None for two that give the same words other ids.

    The chat template and the named tokens are those that the weights have learnt, unless data.tokenizer brings a
    template, or only the data's tokenizer has one.
    """
    data_has_template = bool(of_data.settings.get("chat_template"))
    data_leads = data_has_template and (data_is_named or "chat_template" not in of_model.settings)
    larger = _larger_vocabulary(of_data, of_model, data_leads, has_examples)
    if not larger:
        return None

    settings = of_model.settings | of_data.settings if data_leads else of_data.settings | of_model.settings
    model_file = larger.model_file
    if not model_file and of_data.engine.get_vocab() == of_model.engine.get_vocab():
        model_file = of_data.model_file
    combined = replace(larger, settings=settings, model_file=model_file)
    if not of_data.end_token:
        return combined
    return combined.with_document_ids(of_data.begin_id, of_data.end_id)


def _larger_vocabulary(
    of_data: Tokenizer, of_model: Tokenizer, data_leads: bool, has_examples: bool
) -> Tokenizer | None:
    """Returns the tokenizer that includes the other. The data may have been made with a base model's, or a grown one.

    A tokenizer's words are its tokens without the special ones, which a chat model may have renamed.
    """
    datas_tokens = of_data.engine.get_vocab().items()
    models_tokens = of_model.engine.get_vocab().items()
    data_has_models_words = of_model.words.items() <= datas_tokens
    model_has_datas_words = of_data.words.items() <= models_tokens

    if has_examples and data_has_models_words and not _marks_turns_like(of_model, of_data):
        return of_data
    if models_tokens <= datas_tokens:
        are_alike = len(datas_tokens) == len(models_tokens) and of_data.encodes_like(of_model)
        return of_model if are_alike else of_data
    if data_has_models_words and model_has_datas_words:  # Only their special tokens differ.
        return of_data if data_leads else of_model
    if data_has_models_words:
        return of_data
    if model_has_datas_words:
        return of_model
    return None


def _marks_turns_like(of_model: Tokenizer, of_data: Tokenizer) -> bool:
    """Whether the model's tokenizer gives the data's conversations their ids, with the spaces around their markers."""
    models_added = of_model.engine.get_added_tokens_decoder()
    datas_added = of_data.engine.get_added_tokens_decoder()
    has_each = all(index in models_added and models_added[index] == token for index, token in datas_added.items())
    return has_each and of_data.encodes_like(of_model)


def _with_documents_tokens(tokenizer: Tokenizer, sources: Sequence[Source]) -> Tokenizer:
    """Gives the tokenizer the begin and end tokens that the documents have."""
    for source in sources:
        if source.manifests:
            manifest = source.manifests[0]
            return tokenizer.with_document_ids(manifest.begin_id, manifest.end_id)
    first_id = sources[0].read(0, 1)[0]
    return tokenizer if first_id == tokenizer.begin_id else tokenizer.as_published()


def _can_be_ends_of(tokenizer: Tokenizer, ids: list[int]) -> bool:
    """Whether a model's end ids can be this tokenizer's: its end token is among them, or all are added tokens."""
    added = tokenizer.engine.get_added_tokens_decoder()
    return tokenizer.end_id in ids or all(index in added for index in ids)


def _answer_ends(sources: Sequence[Source], tokenizer: Tokenizer) -> list[int]:
    found = [answers_end_id(source, tokenizer) for source in sources]
    return [index for index in found if index is not None]


def _naming_answers_end(tokenizer: Tokenizer, stops: list[int], answer_ends: list[int]) -> Tokenizer:
    """Makes `eos_token` the token that ends the template's turns if the model stops there, or else the last answers'.

    Rows that came as ids may be masked documents, whose end token must not displace a chat model's.
    """
    of_template = turn_end_id(tokenizer)
    if of_template is not None and of_template in stops:
        return naming_turn_end(tokenizer, of_template)
    return naming_turn_end(tokenizer, answer_ends[-1])


def _with_doubt(tokenizer: Tokenizer, doubt: str | None, is_named: bool) -> Tokenizer:
    """Records this start's doubt, or keeps an earlier start's. Naming the tokenizer in data.tokenizer ends both."""
    settings = dict(tokenizer.settings)
    earlier_doubt = settings.pop(DOUBT, None)
    reason = doubt or earlier_doubt
    if reason and not is_named:
        console.warn(f"Exports will leave the tokenizer out, because {reason}. data.tokenizer names one to keep.")
        settings[DOUBT] = reason
    return replace(tokenizer, settings=settings)


# For `export` and `generate`


def choose_for_export(checkpoint: Checkpoint, asked_for: Tokenizer | None) -> Tokenizer | None:
    """Returns the tokenizer that was asked for, or else the run's own if it can belong to the weights."""
    try:
        own = stored_tokenizer(checkpoint.folder)
    except InputError as error:  # Release 0.1.0 stored whatever lay beside the data.
        console.warn(str(error))
        own = None
    vocab_size = checkpoint.manifest.shape.vocab_size

    if asked_for:
        _warn_if_unsuitable(asked_for, own, vocab_size)
        return _naming_models_turn_end(_completed_by(own, asked_for), checkpoint)
    if not own:
        console.warn("The run knows no tokenizer, so the export has none. --tokenizer adds one.")
        return None
    doubt = misfit(own, [], vocab_size) or own.settings.get(DOUBT)
    if doubt:
        console.warn(f"The run's tokenizer is left out of the export, because {doubt}. --tokenizer adds one.")
        return None
    return _naming_models_turn_end(own.as_published(), checkpoint)


def choose_for_generate(folder: Folder, asked_for: str | None) -> Tokenizer | None:
    """Returns the tokenizer that was asked for, or else that of the checkpoint or the model in `folder`."""
    if asked_for:
        return read_tokenizer(asked_for)
    own = stored_tokenizer(folder)
    return own.as_published() if own else None


def _warn_if_unsuitable(asked_for: Tokenizer, own: Tokenizer | None, vocab_size: int) -> None:
    """Warns and does not refuse, because a run on another tool's token files may have stored the wrong tokenizer."""
    too_large = misfit(asked_for, [], vocab_size)
    if too_large:
        console.warn(f"The tokenizer that was asked for does not fit: {too_large}.")
    if own and belongs_to_weights(own, vocab_size):
        difference = find_difference(asked_for, own, ids=[], are_examples=False)
        if difference:
            console.warn(f"The tokenizer that was asked for is not the one that the run has stored: {difference}.")


def _completed_by(own: Tokenizer | None, asked_for: Tokenizer) -> Tokenizer:
    """Keeps the run's template and its documents' tokens, if the tokenizer that was asked for gives the same ids."""
    if not (own and own.end_token and own.encodes_like(asked_for)):
        return asked_for
    would_lose_template = "chat_template" in own.settings and "chat_template" not in asked_for.settings
    tokenizer = own if would_lose_template else asked_for
    if not recorded_tokens(own.settings):
        return tokenizer
    return tokenizer.with_document_ids(own.begin_id, own.end_id)


def _naming_models_turn_end(tokenizer: Tokenizer, checkpoint: Checkpoint) -> Tokenizer:
    """Makes `eos_token` the token that ends a turn, if only the generation config says that the model stops there.

    Release 0.2.0 kept a turn's token only in the generation config, and so do some published models.
    """
    if tokenizer.settings.get(ENDS_TURNS):
        return tokenizer
    stops = end_ids(read_generation_config(checkpoint.folder))
    unnamed_stops = set(stops) - set(named_end_ids(tokenizer, stops))
    if not unnamed_stops:
        return tokenizer
    turn_end = turn_end_id(tokenizer)
    if turn_end is not None and turn_end in unnamed_stops:
        return naming_turn_end(tokenizer, turn_end)
    return tokenizer
