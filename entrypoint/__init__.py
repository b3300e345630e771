"""Decides what to start, starts it, and watches it. It imports no torch to do so."""
