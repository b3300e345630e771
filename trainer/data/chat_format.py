"""How a run's examples are laid out: their chat template, and the token that ends their answers."""

import collections
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from trainer.chat.turn_ends import trial_conversation
from trainer.data.samples import Samples
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.storage.folder import Folder, on_a_disk
from trainer.tokens.settings import SETTINGS_FILES, Settings, read_settings
from trainer.tokens.tokenizer import CONFIG_FILE, ENDS_TURNS, PUBLISHED_FILES, Tokenizer, is_markup, read_tokenizer
from trainer.util.background import map_in_background

_TOKENS_SAMPLED = 2**18
_TEMPLATE_KEYS = ("chat_template", "bos_token", "eos_token")  # A template may write the two tokens.


@dataclass(frozen=True)
class _Template:
    """The chat template that the examples in one folder of a source were prepared with."""

    source: Source
    folder: Folder
    settings: Settings

    def trial_text(self) -> str:
        """Returns what the template makes of a trial conversation. Templates that differ may still agree on that."""
        with on_a_disk(self.folder, PUBLISHED_FILES) as path:
            return trial_conversation(read_tokenizer(str(path)))


def template_of(sources: Sequence[Source]) -> Settings:
    """Returns the tokenizer's settings under which the last examples were made. The model ends up with that format."""
    templates = _templates(sources)
    if not templates:
        return {}
    # The examples were encoded by the tokenizer.json alone, whatever flags a config gave its special tokens.
    return templates[-1].settings | {"added_tokens_decoder": {}, ENDS_TURNS: False}


def check_one_template(mixed: Iterable[Samples], accepted: Collection[str]) -> list[str]:
    """Refuses a mix of examples in two chat formats, since an export has one. `accepted` ones only draw a warning."""
    templates = _templates([samples.source for samples in mixed])
    distinct = {str(each.settings): each for each in templates}
    if len(distinct) < 2:
        return []
    by_format = {each.trial_text(): each for each in distinct.values()}
    if len(by_format) < 2:
        return []
    sources = [each.source for each in by_format.values()]
    names = " and ".join(source.name for source in sources)
    problem = f"{names} were prepared with different chat templates, and an export can have only the last."
    if all(source.name in accepted or source.fingerprint in accepted for source in sources):
        return [problem]
    raise InputError(f"{problem} Prepare them with the same --chat-template.")


def answers_end_id(source: Source, tokenizer: Tokenizer) -> int | None:
    """Returns the token that ends most of a source's answers. Examples that came as ids have no record of it."""
    recorded = [manifest.turn_end_id for manifest in source.manifests if manifest.turn_end_id is not None]
    if recorded:
        return recorded[-1]
    if not source.has_examples:
        return None

    added = tokenizer.engine.get_added_tokens_decoder()
    markers = {index for index, token in added.items() if token.special or is_markup(token.content)}
    starts, lengths = source.stream.examples()
    sampled_starts = starts[starts < starts[0] + _TOKENS_SAMPLED]
    first = int(starts[0])
    sampled_lengths = lengths[: len(sampled_starts)]
    last_stop = int(sampled_starts[-1] + sampled_lengths[-1])
    ids = source.read(first, last_stop)
    counted = source.counted(first, last_stop)
    ends = collections.Counter[int | None]()
    for start, length in zip(sampled_starts.tolist(), sampled_lengths.tolist(), strict=True):
        example = slice(start - first, start - first + length)
        answer = ids[example][counted[example]]
        last_two = answer[-2:].tolist()  # A line break may follow the token.
        end = next((index for index in last_two if index in markers), None)
        ends[end] += 1
    commonest_end, _ = ends.most_common(1)[0]
    return commonest_end


def _templates(sources: Sequence[Source]) -> list[_Template]:
    found = []
    for source in sources:
        prepared = zip(source.manifests, source.manifest_folders, strict=True)
        folders = [folder for manifest, folder in prepared if manifest.has_examples]
        all_settings = map_in_background(_settings_in, folders, source.stream.scan_threads)
        for folder, settings in zip(folders, all_settings, strict=True):
            if "chat_template" in settings:
                used = {key: settings.get(key) for key in _TEMPLATE_KEYS}
                found.append(_Template(source, folder, used))
    return found


def _settings_in(folder: Folder) -> Settings:
    with on_a_disk(folder, [CONFIG_FILE, *SETTINGS_FILES]) as path:
        return read_settings(path)
