"""Takes back what a sweep has written for a run that was then refused, so that a mistyped command changes nothing."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trainer.storage.folder import LocalFolder, open_folder


@dataclass(frozen=True)
class Undo:
    contents: dict[str, bytes | None]  # By the file's path or address. None stands for a file that was not there.
    missing_folders: list[Path]  # The innermost first.

    @classmethod
    def of(cls, urls: Iterable[str]) -> "Undo":
        """Notes how these files are now."""
        contents = {}
        missing_folders: set[Path] = set()
        for url in urls:
            folder, _, name = url.rpartition("/")
            contents[url] = open_folder(folder).read(name)
            if not url.startswith("s3://"):
                missing_folders.update(parent for parent in Path(url).parents if not parent.exists())
        return cls(contents, sorted(missing_folders, reverse=True))

    def apply(self) -> None:
        for url, content in self.contents.items():
            folder, _, name = url.rpartition("/")
            if content is None:
                open_folder(folder).delete(name)
            else:
                open_folder(folder).write(name, content)
        for path in self.missing_folders:
            LocalFolder(str(path)).delete_if_empty()
