"""Chooses the files of a data set that `prepare` reads: its training split, without what is not data."""
