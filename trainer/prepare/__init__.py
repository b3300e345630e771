"""Turns documents into token files, for `trainer prepare`."""
