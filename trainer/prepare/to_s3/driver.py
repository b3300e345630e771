"""Drives both passes, and writes the manifests."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from trainer.errors import InputError, TrainerError
from trainer.formats.token_manifest import SKIPPED, UNFINISHED, TokenManifest
from trainer.prepare.by_group import PreparedGroups, find_finished_groups
from trainer.prepare.encode import BOOKMARK_EVERY_S, why_nothing
from trainer.prepare.groups import MOST_GROUPS, too_many_groups
from trainer.prepare.inputs import Input
from trainer.prepare.options import Options
from trainer.prepare.output import (
    bookmarked_request,
    describe_tokens,
    find_finished,
    manifest_of,
    refuse_other_files,
    request_digest,
    tokenizer_for,
)
from trainer.prepare.to_s3.bundles import Bundle, divide, short_digest
from trainer.prepare.to_s3.parts import Contents, Joined, folder_of, part_tokens, read_ranges, write_part
from trainer.prepare.to_s3.spills import NO_GROUP, SPILLS, are_all, bytes_by_bundle, list_spills
from trainer.prepare.to_s3.tokenizing import Progress, tokenize
from trainer.prepare.to_s3.unfinished import Unfinished, owning
from trainer.prepare.to_s3.workers import OpenWorkers, Work, Workers, workers_here
from trainer.prepare.writer import Bookmark
from trainer.storage.folder import S3Folder
from trainer.storage.many_requests import for_each, in_threads
from trainer.tokens.tokenizer import Tokenizer
from trainer.util import console
from trainer.util.plural import count_of

Prepared = TokenManifest | PreparedGroups
ShowProgress = Callable[[Bookmark | Joined], None]

_MOST_BYTES_DISCARDED = 10**9  # Less than that is made again in minutes.


def prepare_to_s3(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    out: S3Folder,
    options: Options,
    open_workers: OpenWorkers = workers_here,
    on_progress: ShowProgress = lambda _: None,
) -> Prepared:
    """Does what `prepare` does, or `prepare_groups` with --split-by."""
    work = Work(tokenizer_for(options, tokenizer), options, out)
    request = request_digest(inputs, work.tokenizer, options)

    def find_same() -> Prepared | None:
        if options.split_by:
            return find_finished_groups(out, bookmarked_request(request, work.tokenizer))
        return find_finished(out, inputs, tokenizer, options)

    prepared = find_same()
    if prepared:
        if out.read(UNFINISHED) is not None:  # A command was killed after its manifest.
            with owning(out) as output:
                output.end()
        return prepared
    refuse_other_files(out, work.tokenizer)

    with open_workers(work) as workers, owning(out) as output:
        # The last owner may have finished while this command waited for it.
        prepared = find_same() or _Driver(inputs, request, workers, output, on_progress).run()
        output.end()
    return prepared


class _Driver:
    """One command's way from whatever the output holds to its manifests."""

    def __init__(
        self,
        inputs: Sequence[Input],
        request: str,
        workers: Workers,
        output: Unfinished,
        on_progress: ShowProgress,
    ) -> None:
        self._inputs = inputs
        self._request = request
        self._workers = workers
        self._output = output
        self._on_progress = on_progress
        self._shown_at = time.monotonic()
        self._out = workers.work.out
        self._tokenizer = workers.work.tokenizer
        self._options = workers.work.options
        self._bundles = divide(inputs, self._tokenizer, self._options)
        self._digest = short_digest([[bundle.name for bundle in self._bundles], part_tokens()])

    def run(self) -> Prepared:
        self._refuse_to_lose_much()
        self._output.begin(self._digest, self._tokenizer)
        self._write_spills()
        contents = self._read_contents()
        if self._options.split_by:
            self._output.begin_groups(contents.parts, self._digest, self._tokenizer)
        self._write_parts(contents)
        return self._publish(contents)

    def _refuse_to_lose_much(self) -> None:
        """A command with a mistaken --out or option must not discard days of another's work."""
        sizes = bytes_by_bundle(self._out)
        kept_bytes = sum(sizes.get(bundle.name, 0) for bundle in self._bundles)
        lost_bytes = sum(sizes.values()) - kept_bytes
        if lost_bytes > max(kept_bytes, _MOST_BYTES_DISCARDED):
            raise InputError(
                f"{self._out} holds {lost_bytes / 1e9:,.1f} GB of unfinished work with other inputs or options, which "
                f"this command would discard. Choose another --out, or first delete {self._out.path_of(SPILLS)}/."
            )

    def _write_spills(self) -> None:
        written = list_spills(self._out)
        left = self._bundles_left(written)
        progress = Progress(files=len(self._inputs) - sum(len(bundle.inputs) for bundle in left))
        if any(bundle.name in written for bundle in self._bundles):
            console.say(
                f"Continuing: {progress.files:,} of {count_of(len(self._inputs), 'file')} are tokenized in full. "
                "The counts below are of the new work."
            )
        for step in tokenize(self._workers, left):
            self._output.lease.check()
            progress.add(step)
            self._refuse_too_many(progress.groups)
            self._show(Bookmark(self._request, progress.files, documents=progress.documents, tokens=progress.tokens))

    def _show(self, progress: Bookmark | Joined) -> None:
        """Passes the progress on, but not so often that it would flood a log."""
        if time.monotonic() - self._shown_at > BOOKMARK_EVERY_S:
            self._on_progress(progress)
            self._shown_at = time.monotonic()

    def _bundles_left(self, written: dict[str, list[str]]) -> list[Bundle]:
        return [bundle for bundle in self._bundles if not are_all(bundle.name, written.get(bundle.name, []))]

    def _refuse_too_many(self, groups: set[str]) -> None:
        if len(groups - {NO_GROUP}) > MOST_GROUPS:
            raise too_many_groups(self._options.split_by)

    def _read_contents(self) -> Contents:
        written = list_spills(self._out)
        lacking = self._bundles_left(written)
        if lacking:
            raise TrainerError(
                f"{self._out} lacks tokens of {lacking[0].inputs[0].name} that a worker has written. Give all hosts "
                "the same AWS_ENDPOINT_URL, let nothing delete in that folder, and run the same command again."
            )
        spills = [name for bundle in self._bundles for name in written[bundle.name]]
        contents = Contents(self._out, spills, self._digest)
        self._refuse_too_many(set(contents.parts))
        if not contents.total.documents:
            problem = why_nothing(self._inputs, contents.total, self._first_skipped(contents), self._options)
            has_other_work = len(written) > len(self._bundles)
            if not has_other_work:
                self._output.end()
            raise InputError(problem)
        return contents

    def _first_skipped(self, contents: Contents) -> str:
        lines = self._out.read_range(*contents.skipped[0]) if contents.skipped else b""
        return lines.decode().partition("\n")[0]

    def _write_parts(self, contents: Contents) -> None:
        listings = in_threads(lambda group: folder_of(self._out, group).files(), contents.parts)
        left = []
        for parts, names in zip(contents.parts.values(), listings, strict=True):
            left += [part for part in parts if not part.is_among(names, has_mask=self._options.chat)]
        if left:
            console.say(f"All is tokenized. Joining the tokens into {count_of(len(left), 'pair')} of files.")
        part_count = sum(map(len, contents.parts.values()))
        parts_done = part_count - len(left)
        for _ in self._workers.run(write_part, left):
            self._output.lease.check()
            parts_done += 1
            self._show(Joined(parts_done, part_count))

    def _publish(self, contents: Contents) -> Prepared:
        self._output.lease.confirm()
        if contents.skipped:
            with self._out.create(SKIPPED) as stream:
                stream.writelines(read_ranges(self._out, contents.skipped))
        manifests = {group: self._manifest_of(group, contents) for group in sorted(contents.parts)}

        def describe(group: str) -> None:
            self._output.lease.check()
            describe_tokens(folder_of(self._out, group), self._tokenizer, manifests[group])

        for_each(describe, manifests)
        if not self._options.split_by:
            return manifests[NO_GROUP]
        total = Bookmark(bookmarked_request(self._request, self._tokenizer), **asdict(contents.total))
        groups = PreparedGroups(manifests, total)
        groups.write(self._out)
        return groups

    def _manifest_of(self, group: str, contents: Contents) -> TokenManifest:
        counts = contents.counts[group]
        if self._options.split_by:
            counts = replace(counts, skipped_records=0)  # The folder above lists them for all groups.
        parts = {part.prefix: part.tokens for part in contents.parts[group]}
        return replace(manifest_of(counts, self._tokenizer, self._request), parts=parts)
