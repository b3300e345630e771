"""The first pass: reads the bundles, and tokenizes them into spills.

A bundle is read from its beginning to its end by one reader, since most formats have no other way in. Reading is much
quicker than tokenizing, so the reader of a large bundle hands its chunks to other workers.
"""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from trainer.errors import InputError
from trainer.formats import megatron
from trainer.prepare.by_group import split_by_group
from trainer.prepare.chunks import Chunk, EncodedChunk, Position, encode_chunk, read_chunks
from trainer.prepare.encode import reader_for, refuse_skipped
from trainer.prepare.to_s3.bundles import Bundle
from trainer.prepare.to_s3.spills import spill_name, spills_of, write_spill
from trainer.prepare.to_s3.workers import Work, Workers
from trainer.util import console
from trainer.util.plural import count_of

_MOST_HELPERS = 64  # One reader cannot keep more cores busy, even with a slow tokenizer.
_CORES_OF_A_LARGE_BUNDLE = 0.5  # With more of the work than this, one core would end long after the others.
_FEW_BUNDLES = 16  # With more, a core for each does as much as one reader with helpers.
_SAY_EVERY_S = 60.0


@dataclass
class Progress:
    """What some tasks have done."""

    files: int = 0
    documents: int = 0
    tokens: int = 0
    groups: set[str] = field(default_factory=set)

    def add(self, other: "Progress") -> None:
        self.files += other.files
        self.documents += other.documents
        self.tokens += other.tokens
        self.groups |= other.groups


@dataclass(frozen=True)
class _Assignment:
    """A bundle that has spills left to write."""

    bundle: Bundle
    due_cores: float  # With these, it would take as long as all bundles take on all cores.

    @property
    def is_large(self) -> bool:
        return self.due_cores > _CORES_OF_A_LARGE_BUNDLE

    @property
    def helpers(self) -> int:
        """It has more than its due, so that it can use the cores that other bundles leave."""
        return min(math.ceil(2 * self.due_cores) + 1, _MOST_HELPERS) if self.is_large else 1


@dataclass(frozen=True)
class _Batch:
    """The chunks of one spill."""

    spill: str
    chunks: list[Chunk]
    files_ended: int  # The last batch counts all files of its bundle.


def tokenize(workers: Workers, bundles: Sequence[Bundle]) -> Iterator[Progress]:
    """Writes the bundles' spills. This process reads only what no worker can."""
    total_bytes = sum(bundle.size for bundle in bundles) or 1
    cores = workers.cores()
    for_workers: list[_Assignment] = []
    for_driver: list[_Assignment] = []
    for bundle in bundles:
        assignment = _Assignment(bundle, cores * bundle.size / total_bytes)
        is_one_of_few = bundle.size * _FEW_BUNDLES > total_bytes
        needs_driver = assignment.is_large and is_one_of_few and not workers.can_nest
        (for_driver if needs_driver else for_workers).append(assignment)
    for_workers.sort(key=lambda assignment: -assignment.helpers)  # What takes longest begins first.

    unseen = []
    for outcome in workers.run(_tokenize_if_seen, for_workers):
        if isinstance(outcome, Progress):
            yield outcome
        else:
            unseen.append(outcome)
    left = [assignment.bundle for assignment in for_driver + unseen]
    _refuse_changed(left)
    if unseen:
        files = count_of(sum(len(assignment.bundle.inputs) for assignment in unseen), "input file")
        console.say(f"This host reads {files} that the workers do not have, and sends them the text.")
    batches = (batch for bundle in left for batch in _read_batches(workers.work, bundle))
    yield from workers.run(_tokenize_batch, batches, _MOST_HELPERS)


def _tokenize_if_seen(workers: Workers, assignment: _Assignment) -> Progress | _Assignment:
    """Tokenizes a bundle. It hands the assignment back if this host does not have the files as they were listed."""
    inputs = assignment.bundle.inputs
    if not all(source.is_as_listed() for source in inputs):
        return assignment
    batches = _read_batches(workers.work, assignment.bundle)
    if assignment.is_large:
        results = workers.run(_tokenize_batch, batches, assignment.helpers)
    else:
        results = (_tokenize_batch(workers, batch) for batch in batches)

    progress = Progress()
    said_at = time.monotonic()
    for result in results:
        progress.add(result)
        if assignment.is_large and time.monotonic() - said_at > _SAY_EVERY_S:  # The driver hears only of its end.
            console.say(f"{inputs[0].name}: {count_of(progress.tokens, 'token')} so far.")
            said_at = time.monotonic()
    return progress


def _refuse_changed(bundles: Iterable[Bundle]) -> None:
    for bundle in bundles:
        for source in bundle.inputs:
            if not source.is_as_listed():
                raise InputError(f"{source.name} has changed or gone since the start. Run the same command again.")


def _read_batches(work: Work, bundle: Bundle) -> Iterator[_Batch]:
    """Yields the batches that have no spill yet. A bundle with no records has an empty one, to mark it as done."""
    written = spills_of(work.out, bundle.name)
    chunks = read_chunks(bundle.inputs, reader_for(work.options, work.tokenizer), work.options, Position())
    ahead = list(itertools.islice(chunks, 1))
    for number in itertools.count():
        batch = [*ahead, *itertools.islice(chunks, bundle.chunks_per_spill - 1)]
        ahead = list(itertools.islice(chunks, 1))
        is_last = not ahead
        spill = spill_name(bundle.name, number, is_last)
        if spill not in written:
            yield _Batch(spill, batch, files_ended=len(bundle.inputs) if is_last else 0)
        if is_last:
            return


def _tokenize_batch(workers: Workers, batch: _Batch) -> Progress:
    work = workers.work
    dtype = megatron.token_type(work.tokenizer.vocab_size)
    by_group = write_spill(work.out, batch.spill, _encode(work, batch.chunks), dtype)
    return Progress(
        files=batch.files_ended,
        documents=sum(counts.documents for counts in by_group.values()),
        tokens=sum(counts.tokens for counts in by_group.values()),
        groups=set(by_group),
    )


def _encode(work: Work, chunks: Iterable[Chunk]) -> Iterator[EncodedChunk]:
    for chunk in split_by_group(chunks) if work.options.split_by else chunks:
        encoded = encode_chunk(work.tokenizer, chunk)
        refuse_skipped(encoded, work.options.skip_broken)
        yield encoded
