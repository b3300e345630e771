"""`trainer rollback`: makes the next start go on from an earlier checkpoint, past the data in between."""

import argparse
import contextlib
import json

from entrypoint.commands.one_run import url_of_one_run
from entrypoint.report.summary import read_summary
from trainer.checkpoint.locate import find_store
from trainer.checkpoint.manifest import DamagedError, Manifest
from trainer.checkpoint.rollbacks import Rollback, read_rollbacks
from trainer.checkpoint.store import CheckpointStore, open_checkpoint
from trainer.data.segments import Segment, until
from trainer.errors import InputError, Status
from trainer.runs.folder import CONFIG, DATA_ORDER
from trainer.runs.lease import Lease
from trainer.storage.folder import Folder, open_folder
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    if options.skip_steps is not None and not 0 <= options.skip_steps < 2**31:
        raise InputError(f"--skip-steps is {options.skip_steps}, but must be a number of steps, or 0.")
    url = url_of_one_run(options.run)
    root = find_store(open_folder(url)).root
    if not CheckpointStore(root).steps():
        raise InputError(f"There is no checkpoint in {url}. Give a run's folder, or its checkpoint.dir.")
    lease = Lease([root])  # It refuses a run that is going on.
    try:
        lease.acquire()
        rollback = _decide(CheckpointStore(lease.guard(root.url)), url, options.to, options.skip_steps)
    finally:
        lease.release(puts_back=True)
    console.say(f"The next start goes on from step {rollback.to_step}, past the data of {rollback.skip_steps} steps.")
    later = [str(step) for step in reversed(CheckpointStore(root).steps()) if step > rollback.to_step]
    if later:
        console.say(f"It removes the checkpoints of step {', '.join(later)}. To keep them, branch instead.")
    console.say(f"Until then, deleting {root}/{rollback.file} takes this back.")
    return Status.DONE


def _decide(store: CheckpointStore, url: str, to_step: int, skip_steps: int | None) -> Rollback:
    """Writes the rollback's record, on which the next start acts."""
    earlier = read_rollbacks(store.root)
    corrected = None
    # A second command corrects the first, unless a start has acted on that.
    if earlier and not earlier[-1].automatic and not earlier[-1].has_begun(store.root):
        corrected = earlier.pop()
    steps = store.current_steps(earlier)
    if to_step not in steps:
        raise InputError(f"--to is {to_step}, but the run has checkpoints of step {', '.join(map(str, steps[::-1]))}.")
    try:
        manifest = open_checkpoint(store.folder(to_step)).manifest
    except DamagedError as error:
        raise InputError(f"{store.folder(to_step)} cannot be loaded: {error}.") from error
    run_folder = _run_folder(url, store, manifest)
    if corrected:
        reached = corrected.from_step
    else:
        summary = read_summary(run_folder.url if run_folder else url)
        reached = max(summary.step, to_step)
        if not run_folder and skip_steps is None:
            console.warn(
                "The run's folder is not here, so steps after its newest checkpoint are not skipped. See --skip-steps."
            )

    manifests = _readable_manifests(store, steps)
    # Checkpoints may have been copied without the records.
    rollbacks_so_far = max([each.number for each in earlier] + [each.rollbacks for each in manifests])
    history = _stored_history(run_folder, manifests, rollbacks_so_far)
    rollback = Rollback(
        number=rollbacks_so_far + 1,
        to_step=to_step,
        skip_steps=reached - to_step if skip_steps is None else skip_steps,
        from_step=reached,
        history=tuple(until(history, reached)),
    )
    if corrected:
        store.root.delete(corrected.file)
    rollback.write(store.root)
    return rollback


def _readable_manifests(store: CheckpointStore, steps: list[int]) -> list[Manifest]:
    manifests = []
    for step in steps:
        with contextlib.suppress(DamagedError):
            manifests.append(Manifest.read(store.folder(step)))
    return manifests


def _run_folder(url: str, store: CheckpointStore, manifest: Manifest) -> Folder | None:
    """Finds the run's own folder. Only that knows of the steps since the newest checkpoint."""
    for folder in map(open_folder, (url, manifest.config["run.dir"])):
        if CONFIG in folder.files() and find_store(folder).root.url == store.root.url:
            return folder
    return None


def _stored_history(run_folder: Folder | None, manifests: list[Manifest], rollbacks: int) -> list[Segment]:
    """Returns the history of the data's order, as stored after this many rollbacks. The manifests are newest first."""
    newest = manifests[0].history if manifests[0].rollbacks == rollbacks else []
    if not run_folder:
        return newest
    with contextlib.suppress(ValueError, TypeError, LookupError):  # The file may be missing or damaged.
        order = json.loads(run_folder.read(DATA_ORDER) or b"")
        planned = [Segment.from_json(segment) for segment in order["segments"]]
        # The run may since have gone on elsewhere, from the same checkpoints.
        is_current = not newest or planned[-1].last_step >= manifests[0].step
        if order["rollbacks"] == rollbacks and is_current:
            return planned
    return newest
