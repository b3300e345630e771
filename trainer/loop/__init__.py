"""A rank's work. `train` leads from a checkpoint to the first step, `steps` is the loop, and `step` is one step."""
