"""The list of sources that `prepare --split-by` leaves in the folder above them."""

import posixpath
from collections.abc import Collection

from trainer.errors import InputError
from trainer.formats.megatron import PAIR_SUFFIXES
from trainer.formats.token_manifest import GROUPS
from trainer.storage.folder import Folder
from trainer.storage.textfile import parse_json_object
from trainer.storage.walk import is_hidden
from trainer.util.plural import count_of


def refuse_lost_groups(top: Folder, names: Collection[str]) -> None:
    """Refuses a folder that lacks a source of its list, as a copy that was cut short does.

    `names` are the files below `top`. The list lies above the sources, so a source that is named alone is not checked.
    """
    listing_folders = [posixpath.dirname(name) for name in names if posixpath.basename(name) == GROUPS]
    with_tokens = {posixpath.dirname(name) for name in names if name.endswith(PAIR_SUFFIXES)}
    for folder in sorted(listing_folders):
        if is_hidden(folder):
            continue
        list_name = posixpath.join(folder, GROUPS)
        list_path = top.path_of(list_name)
        stored = parse_json_object(top.read(list_name) or b"{}", list_path)
        listed = [posixpath.join(folder, group) for group in stored.get("groups", [])]
        lost = [source for source in listed if source not in with_tokens]
        if lost:
            raise InputError(
                f"{top.path_of(lost[0])} has no token files, but {list_path} lists it. That folder lacks "
                f"{len(lost):,} of its {count_of(len(listed), 'source')}. Restore what is missing. To train on the "
                "rest, name each source, or delete that list."
            )
