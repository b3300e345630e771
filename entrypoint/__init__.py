"""Decides what to start, starts it, and watches it. It imports no torch to do so."""

from trainer.compat.importer import install

install(__name__)
