"""What the commands tell of a run and of its data."""
