"""Whether a stop fits between the platform's signal and its kill."""

# Trainium's runtime takes this many graphs before it makes the host wait, and they all run before a save.
NEURON_QUEUED_GRAPHS = 3
NEURON_QUEUED_PIPELINE_GRAPHS = 7  # As in AWS's 70B recipe. A pipeline cuts each micro-batch into six.


def micro_batches_in_a_stop(backend: str, accumulation: int, pp: int = 1) -> int:
    """Returns the most micro-batches between a stop signal and its save: those under way, and one while ranks agree.

    In a pipeline these are one rank's parts of micro-batches, and the pipeline has to drain.
    """
    until_ranks_agree = min(3, accumulation)
    draining = 2 * (pp - 1)
    queued = NEURON_QUEUED_GRAPHS if backend == "neuron" else 0
    return until_ranks_agree + draining + queued


def grace_warning(micro_batches_s: float, save_s: float, grace_s: float | None) -> str | None:
    """Returns a warning if a stop would outlast the grace period. `save_s` is 0 where no save has been timed."""
    if not grace_s or micro_batches_s + save_s <= grace_s:
        return None
    save = f"{save_s:,.1f} s to save" if save_s else "then the save"
    return (
        f"A stop takes about {micro_batches_s:,.1f} s to end the micro-batches under way, and {save}. That is longer "
        f"than the {grace_s:g} s between a stop signal and the kill, so a stop would lose the steps since the last "
        "save. Lengthen the platform's grace period, and set checkpoint.grace_s. Where it is fixed, lower "
        "checkpoint.every_minutes."
    )
