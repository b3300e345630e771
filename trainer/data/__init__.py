"""Reads token files for training: sources, their order, and each rank's batches."""
