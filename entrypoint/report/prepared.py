"""Says what `prepare` has understood: the fields, what it has left out, the lengths, and one example."""

import contextlib
import io
import itertools
import math
import textwrap
from collections import Counter
from dataclasses import replace

import numpy as np

from entrypoint.report import samples
from trainer.formats.megatron import TokenFile
from trainer.formats.token_manifest import SKIPPED, TokenManifest
from trainer.prepare.by_group import PreparedGroups
from trainer.prepare.conversations.forms import forms_within, plain_name
from trainer.prepare.options import FieldNames
from trainer.prepare.tally import Event, Tally, describe_left_out
from trainer.storage.folder import Folder
from trainer.storage.many_requests import in_threads
from trainer.tokens.tokenizer import Tokenizer
from trainer.util import console
from trainer.util.plural import count_of

_FIELDS_LISTED = 12
_BROKEN_LISTED = 5
_STRETCHES_SHOWN = 6
_STRETCH_CHARACTERS = 400
_TOKENS_SHOWN = 2**15  # Only these are decoded.
_LENGTHS_SAMPLED = 2**18
_PARTS_SAMPLED = 32
_FEWEST_LENGTHS = 128  # From one part.


def report(out: Folder, manifest: TokenManifest, tokenizer: Tokenizer) -> None:
    """Prints the report on the finished token files in `out`."""
    if manifest.has_examples:
        _show_first_example(out, manifest, tokenizer)
    _say_what_was_read(out, manifest)
    _say_lengths(out, manifest)

    console.say(f"{out} holds {_contents(manifest)}, for a vocabulary of {manifest.vocab_size:,}.")
    if manifest.has_examples:
        _say_answers(manifest, tokenizer)


def report_groups(out: Folder, groups: PreparedGroups, tokenizer: Tokenizer) -> None:
    """Prints the report on the sources that --split-by has written under `out`."""
    total = groups.total
    first_group, first = next(iter(groups.manifests.items()))
    if first.has_examples:
        _show_first_example(out / first_group, first, tokenizer)
    of_all = replace(
        first, tally=total.tally, empty_documents=total.empty_documents, skipped_records=total.skipped_records
    )
    _say_what_was_read(out, of_all)
    for group, manifest in groups.manifests.items():
        console.say(samples.printable(f"  {out.path_of(group)} holds {_contents(manifest)}."))
    sources = count_of(len(groups.manifests), "source")
    console.say(f"{out} holds {sources}, for a vocabulary of {first.vocab_size:,}. List them in data.path.")


def _contents(manifest: TokenManifest) -> str:
    documents = count_of(manifest.documents, "example" if manifest.has_examples else "document")
    return f"{count_of(manifest.tokens, 'token')} from {documents}"


def _say_what_was_read(out: Folder, manifest: TokenManifest) -> None:
    tally = Tally.from_json(manifest.tally or {})
    _say_fields("Fields used", tally.used)
    _say_fields("Fields ignored", tally.ignored)
    _say_if_conversations(manifest, tally)
    _say_left_out(out, manifest, tally)
    _say_events(manifest, tally)


def _show_first_example(out: Folder, manifest: TokenManifest, tokenizer: Tokenizer) -> None:
    file = TokenFile(out, min(manifest.tokens_by_prefix))
    limit = min(file.length, _TOKENS_SHOWN)
    starts = file.starts(0, limit)
    stop = int(starts[1]) if len(starts) > 1 else limit
    stretches = samples.stretches(file.read(0, stop).tolist(), file.counted(0, stop).tolist(), tokenizer)
    text = "".join(map(_shortened, stretches[:_STRETCHES_SHOWN]))
    if len(stretches) > _STRETCHES_SHOWN + 1:
        text += " [...]"
    console.say(f"The first example. The model learns to write what stands between {samples.OPEN} and {samples.CLOSE}:")
    console.say(textwrap.indent(samples.printable(text).rstrip("\n"), "  | ", lambda _: True))


def _shortened(text: str) -> str:
    """Keeps both ends, since they show where the loss begins and stops."""
    half = _STRETCH_CHARACTERS // 2
    return text if len(text) <= _STRETCH_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _say_fields(title: str, records_by_field: Counter[str]) -> None:
    if not records_by_field:
        return
    commonest = records_by_field.most_common(_FIELDS_LISTED)
    listed = ", ".join(f"{name[:60] or '(no name)'} ({records:,})" for name, records in commonest)
    more = ", and more" if len(records_by_field) > _FIELDS_LISTED else ""
    console.say(samples.printable(f"{title}, and in how many records: {listed}{more}."))


def _say_if_conversations(manifest: TokenManifest, tally: Tally) -> None:
    """Points out ignored fields of documents that would make conversations."""
    ignored = set(map(plain_name, tally.ignored))
    form = next((form for form in forms_within(ignored, FieldNames()) if not form.ids), None)
    if form and not manifest.has_examples:
        console.say(f"With --chat-template, {' and '.join(form.names)} would make examples for fine-tuning.")


def _say_left_out(out: Folder, manifest: TokenManifest, tally: Tally) -> None:
    sentences = describe_left_out(tally)
    if manifest.empty_documents:
        subject = count_of(manifest.empty_documents, "document was", plural="documents were")
        sentences.append(f"{subject} empty and gave no tokens.")
    for sentence in sentences:
        console.note(sentence)
    if manifest.skipped_records:
        console.warn(f"Broken records skipped: {manifest.skipped_records:,}. {out.path_of(SKIPPED)} lists them all.")
        with contextlib.suppress(OSError), io.TextIOWrapper(out.open(SKIPPED), encoding="utf-8") as listed:
            console.note("".join(f"  {line}" for line in itertools.islice(listed, _BROKEN_LISTED)).rstrip())
    elif not sentences and manifest.tally is not None:
        console.say("No record was left out.")


def _say_events(manifest: TokenManifest, tally: Tally) -> None:
    events = tally.events
    if events[Event.SPLIT]:
        console.say(
            f"Conversations that became several examples: {events[Event.SPLIT]:,}. In use, their later prompts would "
            "not begin with the earlier turns as the model wrote them."
        )
    if events[Event.WRITTEN_CHAT]:
        all_counts = "" if manifest.has_examples else " All of their text counts in the loss, also the questions."
        console.say(
            f"Records that a chat template had already written, and that keep its special tokens: "
            f"{events[Event.WRITTEN_CHAT]:,}.{all_counts}"
        )
    if events[Event.SPELLED_TOKEN]:
        console.say(
            f"Records that spell out a special token, which stays text: {events[Event.SPELLED_TOKEN]:,}. "
            "With --special-tokens tokens, it becomes the token."
        )


def _sample_lengths(out: Folder, manifest: TokenManifest) -> np.ndarray:
    """Returns the documents' lengths, or a sample of them from evenly spaced parts."""
    prefixes = sorted(manifest.tokens_by_prefix)
    stride = math.ceil(len(prefixes) / _PARTS_SAMPLED)
    files = list(in_threads(lambda prefix: TokenFile(out, prefix), prefixes[::stride]))
    documents = sum(file.documents for file in files)

    def sample(file: TokenFile) -> np.ndarray:
        its_share = _LENGTHS_SAMPLED * file.documents // documents
        return file.sampled_lengths(max(its_share, _FEWEST_LENGTHS))

    return np.concatenate(list(in_threads(sample, files)))


def _say_lengths(out: Folder, manifest: TokenManifest) -> None:
    lengths = _sample_lengths(out, manifest)
    median, most = np.percentile(lengths, [50, 99], method="higher")
    sampled = f", in a sample of {len(lengths):,}" if len(lengths) < manifest.documents else ""
    console.say(
        f"Lengths in tokens{sampled}: the shortest has {lengths.min():,}, half have up to {median:,}, "
        f"99% up to {most:,}, and the longest {lengths.max():,}."
    )


def _say_answers(manifest: TokenManifest, tokenizer: Tokenizer) -> None:
    turn_end = None if manifest.turn_end_id is None else tokenizer.engine.id_to_token(manifest.turn_end_id)
    each_with = f", each with its {turn_end}" if turn_end else ""
    verb = "counts" if manifest.counted_tokens == 1 else "count"
    console.say(f"{manifest.counted_tokens:,} of them {verb} in the loss: the answers{each_with}.")
    if manifest.tally is None:
        console.warn(
            "These token files are of an earlier release, which could misread tool calls, reasoning and marks, and "
            "could end an answer with no token. They stay as they are, so prepare them again into another --out."
        )
