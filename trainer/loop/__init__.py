"""The training loop. `train` sets a start up, and `step` holds one step from top to bottom."""
