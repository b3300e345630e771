"""Keeps the import paths and names of earlier releases working. Nothing else in the project uses them."""
