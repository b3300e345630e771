"""Decides what each step of a run does, before any device is touched. `run_plan` is the result."""
