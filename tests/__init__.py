"""A regular package, because the Neuron image's NeMo installs a top-level `tests` that would hide a namespace one."""
