"""Turns a model's losses into scores, and compares those with the run's first. A run and `trainer eval` share it."""
