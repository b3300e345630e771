"""Plumbing that knows nothing of training: messages, files, S3 and the hub."""
