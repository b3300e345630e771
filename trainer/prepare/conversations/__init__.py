"""Reads a conversation out of a record, in any of the forms in which people publish them."""
