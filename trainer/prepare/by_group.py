"""`prepare --split-by`: writes a source for each group, in one pass over the inputs.

Each group has a writer and a bookmark of its own. The output folder has one too, which holds the lock and lists the
broken records. After a kill the pass goes on from the earliest bookmark, and each writer passes over what it has.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainer.errors import InputError
from trainer.formats import megatron
from trainer.formats.token_manifest import GROUPS, TokenManifest
from trainer.prepare.chunks import Chunk, EncodedChunk, Position, read_chunks
from trainer.prepare.encode import BOOKMARK_EVERY_S, Encoder, reader_for, refuse_skipped, why_nothing
from trainer.prepare.groups import MOST_GROUPS, too_many_groups
from trainer.prepare.inputs import Input
from trainer.prepare.options import Options
from trainer.prepare.output import (
    bookmarked_request,
    finish,
    refuse_other_files,
    request_digest,
    tokenizer_for,
)
from trainer.prepare.tally import Tally
from trainer.prepare.writer import Bookmark, TokenWriter
from trainer.storage.folder import Folder, LocalFolder, as_folder
from trainer.storage.textfile import parse_json_object
from trainer.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class PreparedGroups:
    """The finished output. Its groups are folders of token files."""

    manifests: dict[str, TokenManifest]  # By group, in the order of the names.
    total: Bookmark  # The counts over all groups.

    def write(self, out: Folder) -> None:
        """Writes the list of the groups, which marks the work as done."""
        listing = {"groups": list(self.manifests), "total": vars(self.total)}
        out.write(GROUPS, json.dumps(listing).encode())


def prepare_groups(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    out: Path,
    options: Options,
    encode: Encoder,
    on_progress: Callable[[Bookmark], None],
) -> PreparedGroups:
    """Does what `prepare` does, into a folder under `out` for each group."""
    tokenizer = tokenizer_for(options, tokenizer)
    request = request_digest(inputs, tokenizer, options)
    finished = find_finished_groups(as_folder(out), bookmarked_request(request, tokenizer))
    if finished:
        return finished
    refuse_other_files(out, tokenizer)

    with contextlib.ExitStack() as open_files:
        writers = _Writers(out, tokenizer, request, options, open_files)
        on_progress(writers.total)
        chunks = read_chunks(inputs, reader_for(options, tokenizer), options, writers.earliest_position)
        _write_chunks(encode(tokenizer, split_by_group(chunks)), writers, options.skip_broken, on_progress)
        if not writers.total.documents:
            problem = why_nothing(inputs, writers.top.bookmark, writers.top.first_skipped(), options)
            writers.discard()
            raise InputError(problem)
        return writers.finish()


def find_finished_groups(out: Folder, request: str) -> PreparedGroups | None:
    """Returns what the same command has finished in `out`. It refuses a folder that has lost a source since."""
    content = out.read(GROUPS)
    if content is None:
        return None
    stored = parse_json_object(content, out.path_of(GROUPS))
    manifests = {}
    for group in stored["groups"]:
        manifest = TokenManifest.read(out / group)
        if not manifest:
            raise InputError(f"{out} holds the sources of a --split-by, but {group} is gone. Choose another --out.")
        manifests[group] = manifest
    total = Bookmark(**stored["total"])
    return PreparedGroups(manifests, total) if total.request == request else None


def split_by_group(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Cuts each chunk into one for each group. A last one has no group, and has the records that could not be read."""
    for chunk in chunks:
        parts: dict[str | None, Chunk] = {}
        for item in chunk.documents or chunk.conversations:
            if item.group not in parts:
                parts[item.group] = Chunk(chunk.options, chunk.end, group=item.group)
            parts[item.group].add(item)
        if len(parts) > MOST_GROUPS:
            raise too_many_groups(chunk.options.split_by)
        yield from parts.values()
        yield Chunk(chunk.options, chunk.end, skipped=chunk.skipped)


def _write_chunks(
    chunks: Iterable[EncodedChunk], writers: "_Writers", skip_broken: bool, on_progress: Callable[[Bookmark], None]
) -> None:
    """Bookmarks are saved only after the last part of a chunk, so that a later pass cuts the same chunks."""
    bookmarked_at = time.monotonic()
    parts = []
    for chunk in chunks:
        refuse_skipped(chunk, skip_broken)
        parts.append(chunk)
        if chunk.group is not None:
            continue
        writers.write(parts)
        parts = []
        if time.monotonic() - bookmarked_at > BOOKMARK_EVERY_S:
            writers.save_bookmarks()
            on_progress(writers.total)
            bookmarked_at = time.monotonic()


class _Writers:
    """The writers of all groups, and that of the output folder itself."""

    def __init__(
        self, out: Path, tokenizer: Tokenizer, request: str, options: Options, open_files: contextlib.ExitStack
    ) -> None:
        """Takes up the groups that an earlier pass has begun or finished."""
        self._out = out
        self._tokenizer = tokenizer
        self._request = request
        self._key = options.split_by
        self._open_files = open_files
        self.top = self._open(out)
        self._saved_position = self.top.position
        self._unfinished: dict[str, TokenWriter] = {}
        self._finished: dict[str, TokenManifest] = {}
        for folder in sorted(path for path in out.iterdir() if path.is_dir()):
            manifest = TokenManifest.read(folder)
            if manifest and manifest.request == request and manifest.begin_id == tokenizer.begin_id:
                self._finished[folder.name] = manifest
            elif not manifest and self._is_ours(folder):
                writer = self._open(folder)
                writer.save_bookmark()  # It may have had to start again.
                self._unfinished[folder.name] = writer

    @property
    def earliest_position(self) -> Position:
        return min(writer.position for writer in (self.top, *self._unfinished.values()))

    @property
    def total(self) -> Bookmark:
        """The output folder's bookmark, with the documents and the tokens of all groups."""
        groups: list[TokenManifest | Bookmark] = [writer.bookmark for writer in self._unfinished.values()]
        groups += self._finished.values()
        return replace(
            self.top.bookmark,
            documents=sum(group.documents for group in groups),
            tokens=sum(group.tokens for group in groups),
        )

    def write(self, parts: list[EncodedChunk]) -> None:
        """Writes the parts of one chunk."""
        end = parts[-1].end
        for part in parts:
            if part.group is not None and part.group not in self._finished:
                writer = self._writer_of(part.group)
                if writer.position < end:
                    writer.write(replace(part, skipped=[]))
        if self.top.position < end:
            self.top.write(_report_of(parts))
        for writer in self._unfinished.values():
            writer.position = max(writer.position, end)

    def save_bookmarks(self) -> None:
        for writer in (*self._unfinished.values(), self.top):
            writer.save_bookmark()
        self._saved_position = self.top.position

    def finish(self) -> PreparedGroups:
        """Publishes each group that has a document. The list of the groups comes last, and marks the work as done."""
        self.save_bookmarks()
        total = self.total
        for group, writer in self._unfinished.items():
            if writer.bookmark.documents:
                self._finished[group] = finish(writer, self._tokenizer, self._request)
            else:
                _remove(writer)
        groups = PreparedGroups(dict(sorted(self._finished.items())), total)
        self.top.publish_skipped()
        groups.write(as_folder(self._out))
        self.top.clean_up()
        return groups

    def discard(self) -> None:
        for writer in self._unfinished.values():
            _remove(writer)
        self.top.clean_up()

    def _is_ours(self, folder: Path) -> bool:
        """Whether a folder has unfinished work of this request. Another `prepare` may be writing beside the groups."""
        return TokenWriter.request_left_in(folder) == self.top.bookmark.request

    def _writer_of(self, group: str) -> TokenWriter:
        if group in self._unfinished:
            return self._unfinished[group]
        if len(self._unfinished) + len(self._finished) >= MOST_GROUPS:
            self.discard()
            raise too_many_groups(self._key)
        folder = self._out / group
        if folder.is_file():
            raise InputError(f"{folder} is a file, and --split-by needs that name for a source. Choose another --out.")
        refuse_other_files(folder, self._tokenizer)
        writer = self._open(folder)
        writer.position = self._saved_position  # No record before that belongs to this group.
        writer.save_bookmark()
        self._unfinished[group] = writer
        return writer

    def _open(self, folder: Path) -> TokenWriter:
        dtype = megatron.token_type(self._tokenizer.vocab_size)
        writer = TokenWriter(folder, dtype, bookmarked_request(self._request, self._tokenizer))
        return self._open_files.enter_context(writer)


def _report_of(parts: list[EncodedChunk]) -> EncodedChunk:
    """Returns what is to be reported of a whole chunk, with no ids."""
    tally = Tally()
    for part in parts:
        tally.add(part.tally)
    return replace(
        parts[-1],
        skipped=[report for part in parts for report in part.skipped],
        tally=tally,
        empty_documents=sum(part.empty_documents for part in parts),
    )


def _remove(writer: TokenWriter) -> None:
    writer.clean_up()
    LocalFolder(str(writer.folder)).delete_if_empty()
