import os


def get_logical_neuron_cores():
    """The real one returns text too."""
    return os.environ.get("NEURON_LOGICAL_NC_CONFIG", "2")
