"""Keeps a run from learning padding as if it were text."""

from collections.abc import Collection, Iterable

from trainer.data.samples import Samples
from trainer.errors import InputError
from trainer.formats.arrow_padding import find_padding


def check_padding(sources: Iterable[Samples], accepted: Collection[str] = ()) -> list[str]:
    """Refuses Arrow rows that are plainly padded and have no mask for that. Returns warnings about the doubtful ones.

    A source whose name or fingerprint is `accepted` only draws a warning, so that a run under way can go on.
    """
    warnings = []
    for source in dict.fromkeys(samples.source for samples in sources):
        padding = find_padding([part for part in source.parts if part.has_rows])
        if not padding:
            continue
        found = f"Rows of {source.name} begin or end with a run of id {padding.token_id}"
        fix = "Add an attention_mask column that is 0 on the padding, or save the rows without padding."
        if not padding.is_plain:
            warnings.append(f"{found}. If that is padding, it counts as text. {fix}")
            continue
        problem = f"{found}. That is padding, and it makes up {padding.share:.0%} of the ids that count in the loss."
        if source.name not in accepted and source.fingerprint not in accepted:
            raise InputError(f"{problem} {fix}")
        warnings.append(f"{problem} The run began with these rows, and keeps them.")
    return warnings
