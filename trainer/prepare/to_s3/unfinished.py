"""An output in S3 while it is written: who owns it, the marks that keep training away, and what is removed."""

import contextlib
import json
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass

from trainer.errors import InputError
from trainer.formats.token_manifest import DATA_FILES, GROUPS, MANIFEST, UNFINISHED, TokenManifest, is_output_name
from trainer.prepare.output import refuse_other_files
from trainer.prepare.to_s3.spills import SPILLS, remove_spills
from trainer.runs import s3_rehearsal
from trainer.runs.lease import Lease
from trainer.runs.rehearsal import RehearsalError
from trainer.storage.folder import Folder, S3Folder
from trainer.storage.many_requests import for_each, in_threads
from trainer.storage.textfile import parse_json_object
from trainer.tokens.tokenizer import MODEL_FILE, Tokenizer
from trainer.util import console


@dataclass(frozen=True)
class _Mark:
    """The content of UNFINISHED. Each group has a mark of its own, since training may be given its folder alone."""

    digest: str  # It identifies the inputs and the options.
    of_group: bool = False

    @classmethod
    def read(cls, folder: Folder) -> "_Mark | None":
        content = folder.read(UNFINISHED)
        if content is None:
            return None
        stored = parse_json_object(content, folder.path_of(UNFINISHED))
        return cls(stored.get("digest", ""), stored.get("of_group", False))

    def write(self, folder: Folder) -> None:
        folder.write(UNFINISHED, json.dumps(asdict(self)).encode())


def require_usable(out: S3Folder) -> None:
    """Refuses an output that this role may not list, read, write or delete in. A finished one is only read."""
    try:
        if out.files().keys().isdisjoint([MANIFEST, GROUPS]):
            s3_rehearsal.rehearse_files(out)
    except RehearsalError as error:
        raise InputError(f"--out ({out}) {error}") from error
    except PermissionError as error:
        raise InputError(f"--out ({out}) cannot be listed: {error}.") from error


@contextlib.contextmanager
def owning(out: S3Folder) -> Iterator["Unfinished"]:
    """Holds the lease that a run holds on its folder. It refuses a second command, and waits out a killed one."""
    lease = Lease([out])
    try:
        lease.acquire()
        yield Unfinished(out, lease)
    finally:
        lease.release()


class Unfinished:
    """The changes that only the owner of an output may make."""

    def __init__(self, out: S3Folder, lease: Lease) -> None:
        self.lease = lease
        self._out = out

    def begin(self, digest: str, tokenizer: Tokenizer) -> None:
        """Marks the output as this command's. Another command's parts go, and its spills stay until the end."""
        refuse_other_files(self._out, tokenizer)
        earlier = _Mark.read(self._out)
        if earlier and earlier.of_group:
            raise InputError(f"{self._out} is a source of an unfinished --split-by. Choose another --out.")
        groups = self._marked_groups()
        for_each(_refuse_files_added_since, [self._out, *groups])
        with contextlib.suppress(PermissionError):  # `end` warns of it.
            self._abort_uploads(groups)
        if earlier and earlier.digest != digest:
            console.warn(
                f"The unfinished work in {self._out} has other inputs, options or rules. "
                "This command keeps only what it would make alike."
            )
            for_each(_remove_output_files, [self._out, *groups])
            for_each(_unmark, groups)
        _Mark(digest).write(self._out)

    def begin_groups(self, groups: Collection[str], digest: str, tokenizer: Tokenizer) -> None:
        """Marks the folders of the groups, unless one of them holds something else."""
        mark = _Mark(digest, of_group=True)

        def refuse_if_taken(folder: Folder) -> None:
            found = _Mark.read(folder)
            if not found:
                refuse_other_files(folder, tokenizer)
            elif found != mark:
                raise InputError(f"{folder} holds the unfinished work of another prepare. Choose another --out.")

        folders = [self._out / group for group in groups]
        for_each(refuse_if_taken, folders)
        for_each(mark.write, folders)

    def end(self) -> None:
        """Removes all working files. The output's mark goes last, so that a repeated command removes what is left."""
        self.lease.confirm()
        groups = self._marked_groups()
        try:
            self._abort_uploads(groups)
        except PermissionError as error:
            console.warn(f"Any upload that a killed worker has left in {self._out} stays, and is billed: {error}.")
        remove_spills(self._out)
        for_each(_unmark, groups)
        self._out.delete(UNFINISHED)

    def _marked_groups(self) -> list[Folder]:
        """Returns the folders of the unfinished groups. Another `prepare` may be writing beside them."""
        top = _Mark.read(self._out)
        if not top:
            return []
        folders = [self._out / name for name in self._out.folders()]
        marks = in_threads(_Mark.read, folders)
        wanted = _Mark(top.digest, of_group=True)
        return [folder for folder, mark in zip(folders, marks, strict=True) if mark == wanted]

    def _abort_uploads(self, groups: list[Folder]) -> None:
        """Aborts the uploads of killed workers, because S3 bills them."""
        bucket = self._out.bucket
        own_folders = {folder.url for folder in (self._out, *groups)}

        def is_ours(upload: dict[str, str]) -> bool:
            folder, _, name = f"s3://{bucket.name}/{upload['Key']}".rpartition("/")
            is_spill = folder.startswith(self._out.path_of(f"{SPILLS}/"))
            return is_spill or (folder in own_folders and is_output_name(name))

        def abort(upload: dict[str, str]) -> None:
            with contextlib.suppress(FileNotFoundError):
                bucket.call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

        for_each(abort, list(filter(is_ours, bucket.uploads(self._out.prefix))))


def _refuse_files_added_since(folder: Folder) -> None:
    """Refuses token files that someone else has put beside unfinished work. They must not be cleared away with it."""
    names = folder.files()
    foreign = [name for name in DATA_FILES if name in names]
    if MANIFEST in names and not TokenManifest.read(folder):
        foreign.append(MANIFEST)
    if foreign:
        raise InputError(f"{folder} already holds other token files ({', '.join(foreign)}). Choose another --out.")


def _remove_output_files(folder: Folder) -> None:
    """A tokenizer.model stays, since it may be the user's own."""
    folder.delete_all([name for name in folder.files() if is_output_name(name) and name != MODEL_FILE])


def _unmark(folder: Folder) -> None:
    folder.delete(UNFINISHED)
