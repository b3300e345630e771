"""Reads token files for training: sources, their samples, and the order of those."""
