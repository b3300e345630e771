"""The sources that a stored run already has. The checks of new data must not strand a run that is under way."""

from trainer.checkpoint.manifest import Manifest
from trainer.config.phases import sources_of


def accepted_sources(saved: Manifest | None, is_same_run: bool) -> set[str]:
    """Returns the fingerprints of the checkpoint's training data, and for the same run also all its sources' names.

    Only the training data has stored fingerprints. A branch may have put other tokens under a name of its parent's.
    """
    if not saved:
        return set()
    names = sources_of(saved.run_config) if is_same_run else []
    return {*saved.data["data.path"], *names}
